"""A replica's process: an ordinary server, on its share of the host's cores."""

import os
import signal
import sys
import threading
from contextlib import suppress

from google.protobuf.json_format import MessageToJson

from telecine_server import app
from telecine_server.api.auth import TOKEN_VARIABLE
from telecine_server.errors import UserFacingError
from telecine_server.replicas.cores import cores_near, share_cores
from telecine_server.replicas.messages import Launch, Outcome


def _end_with_keeper() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    outcomes = int(sys.argv[1])
    os.set_inheritable(outcomes, False)
    launch = Launch.model_validate_json(sys.stdin.buffer.readline())
    # Thread and decoder pools size themselves by these, so replicas do not fight over cores.
    nearest = [cores_near(gpu) for gpu in launch.gpus_on_host]
    cores = share_cores(sorted(os.sched_getaffinity(0)), nearest)[launch.place_on_host]
    os.sched_setaffinity(0, cores)
    os.environ.update({"OMP_NUM_THREADS": str(len(cores)), TOKEN_VARIABLE: launch.token or ""})
    threading.Thread(target=_end_with_keeper, daemon=True).start()
    with suppress(OSError):  # Another host need not have it.
        os.chdir(launch.folder)

    def say(outcome: Outcome) -> None:
        os.write(outcomes, outcome.model_dump_json().encode() + b"\n")

    def announce(ready: app.Ready) -> None:
        info = MessageToJson(ready.info)
        say(Outcome(grpc_port=ready.grpc.port, metrics_port=ready.metrics.port, info=info))

    try:
        app.serve(launch.settings, announce)
    except (UserFacingError, OSError) as error:
        with suppress(BrokenPipeError):  # It had been ready.
            say(Outcome(error=str(error)))
            sys.exit(1)
        sys.exit(str(error))


if __name__ == "__main__":
    main()
