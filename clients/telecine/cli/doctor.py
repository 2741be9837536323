"""`telecine doctor`."""

import json

from telecine.cli.common import Json, using_server_package


def doctor(as_json: Json = False) -> None:
    """Say what a server on this host would use, and how to get what is missing."""
    with using_server_package():
        from telecine_server.doctor import examine

        findings = examine()
    if as_json:
        print(
            json.dumps({each.subject: {"ok": each.ok, "detail": each.detail} for each in findings})
        )
        return
    for subject, ok, detail in findings:
        print(f"{subject:14}{'ok' if ok else 'missing':9}{detail}")
