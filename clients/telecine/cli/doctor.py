"""`telecine doctor`."""

import json
from typing import Annotated, Any

import typer

from telecine.cli.common import Json, using_server_package
from telecine.errors import TelecineError

_LARGEST_GB = 10_000


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="Also plan this model's GPU memory, from its config.")
    ] = None,
    gpu_gb: Annotated[
        float | None,
        typer.Option(metavar="N", help="Plan for a card of N GB.", show_default="this host's GPU"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what a server on this host would use, and how to get what is missing.

    Examples:
      telecine doctor
      telecine doctor Qwen/Qwen3-VL-8B-Instruct --gpu-gb 24
    """
    if gpu_gb is not None and model is None:
        raise TelecineError("--gpu-gb needs a MODEL to plan for")
    if gpu_gb is not None and not 1 <= gpu_gb <= _LARGEST_GB:
        raise TelecineError(f"--gpu-gb must be from 1 to {_LARGEST_GB}, not {gpu_gb:g}")
    with using_server_package():
        from telecine_server.logs import quiet_libraries

        quiet_libraries()
        from telecine_server.doctor import examine, examine_memory

        # First, so that a wrong MODEL is refused before the decoders are started.
        memory = {} if model is None else {"memory": examine_memory(model, gpu_gb)._asdict()}
        host: dict[str, Any] = {
            subject: {"ok": ok, "detail": detail} for subject, ok, detail in examine()
        }
    findings = host | memory
    if as_json:
        print(json.dumps(findings))
        return
    for subject, finding in findings.items():
        print(f"{subject:14}{'ok' if finding['ok'] else 'missing':9}{finding['detail']}")
