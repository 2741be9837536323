import re
import shlex
import subprocess
import sys

import pytest
import typer

from telecine.cli import app

MOST_UNDER_A_HEADING = 13


def commands(group, path=()):
    context = typer.Context(group)
    for name in group.list_commands(context):
        _, command, _ = group.resolve_command(context, [name])
        if isinstance(command, typer.core.TyperGroup):
            yield from commands(command, (*path, name))
        else:
            yield " ".join([*path, name]), command


COMMANDS = dict(commands(typer.main.get_command(app)))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_shows_examples_that_parse(cli, name):
    command, page = COMMANDS[name], cli(*name.split(), "--help").stdout
    assert command.examples
    for example in command.examples:
        assert f"\n  {example}\n" in page
        assert example.startswith(f"telecine {name}")
        command.make_context(name, shlex.split(example.removeprefix(f"telecine {name}")))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_listed_once_in_a_short_section(cli, name):
    page = cli(*name.split(), "--help").stdout
    sections = [re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for text in page.split("\n\n")]
    assert max(map(len, sections)) <= MOST_UNDER_A_HEADING
    flags = [each.opts[0] for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert sorted(flag for section in sections for flag in section) == sorted([*flags, "--help"])


def test_help_and_scoring_import_nothing_slow():
    script = """
import sys
from telecine.cli import app

app(["--help"], standalone_mode=False)
assert not {"asyncio", "grpc", "pydantic", "rich"} & sys.modules.keys()
app(["eval", "--help"], standalone_mode=False)
import telecine.evals.tasks.video_mme.scoring

assert not {"asyncio", "grpc", "jinja2", "numpy", "rich"} & sys.modules.keys()
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "Run Video-MME" in finished.stdout
