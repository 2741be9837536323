"""Fails any unit test that starts a model server, in a child process or in this one."""

import re
import subprocess
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest

# The server imports each of these only when it starts that engine.
_ENGINE_MODULES = "telecine_server.engine.reference", "telecine_server.engine.vllm.engine"
_SERVE_COMMAND = re.compile(r"\b(telecine|vllm)\S* serve\b(?!.* --help)")


def _refuse():
    pytest.fail("a unit test may not start a model server: move it to tests/integration")


class _RefusedEngineModule(ModuleType):
    def __getattr__(self, name):
        if name.endswith("Engine"):
            _refuse()
        raise AttributeError(name)


@contextmanager
def _no_model_servers():
    start_process = subprocess.Popen.__init__

    def start_unless_server(self, args, *others, **options):
        words = args if isinstance(args, list | tuple) else [args]
        if _SERVE_COMMAND.search(" ".join(map(str, words))):
            _refuse()
        start_process(self, args, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_unless_server)
        for name in _ENGINE_MODULES:
            patch.setitem(sys.modules, name, _RefusedEngineModule(name))
        yield


# Hooks, because an autouse fixture would not cover the fixtures of wider scope.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if "tiny_server" in item.fixturenames:  # An integration test may have started it already.
        _refuse()
    with _no_model_servers():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _no_model_servers():
        return (yield)
