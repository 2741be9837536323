"""Installs the stand-in as soon as a process has imported torch, which many never do."""

import os
import sys
from importlib.machinery import PathFinder


class AfterTorch:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests.support.cuda_stand_in import SIZE_VARIABLE, runtime

            runtime.install(float(os.environ[SIZE_VARIABLE]))

        spec.loader.exec_module = execute_and_install
        return spec


# vLLM spawns its engine with multiprocessing, and its CPU build must see the host as it is.
if "--multiprocessing-fork" not in sys.orig_argv:
    sys.meta_path.insert(0, AfterTorch)
