"""A replica's process: an ordinary server, on its share of the host's cores."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from google.protobuf.json_format import MessageToJson

from telecine_media.host import usable_cores
from telecine_server import app
from telecine_server.api.auth import TOKEN_VARIABLE
from telecine_server.errors import UserFacingError
from telecine_server.replicas.actor import LaunchResult, LaunchSpec
from telecine_server.replicas.cores import cores_near, share_cores

if TYPE_CHECKING:
    from telecine_server.core import ServerInfo


def _exit_with_actor() -> None:
    """Kills this process group when standard input closes, which means that the actor died."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    result_fd = int(sys.argv[1])
    os.set_inheritable(result_fd, False)
    spec = LaunchSpec.model_validate_json(sys.stdin.buffer.readline())
    # Thread and decoder pools size themselves by the affinity, so replicas do not compete.
    nearest = [cores_near(gpu) for gpu in spec.gpus_on_host]
    cores = share_cores(sorted(os.sched_getaffinity(0)), nearest)[spec.index_on_host]
    os.sched_setaffinity(0, cores)
    threads = usable_cores(spec.config.scheduler.replicas_on_host)
    os.environ.update({"OMP_NUM_THREADS": str(threads), TOKEN_VARIABLE: spec.token or ""})
    threading.Thread(target=_exit_with_actor, daemon=True).start()
    with suppress(OSError):  # Another host need not have it.
        os.chdir(spec.working_directory)

    def report(result: LaunchResult) -> None:
        os.write(result_fd, result.model_dump_json().encode() + b"\n")

    def announce(ready: app.Ready, server_info: "ServerInfo") -> None:
        # NumPy starts its threads when it is imported, which must be after the cores are set.
        from telecine_server.api.protobuf import encode_server_info

        info = MessageToJson(encode_server_info(server_info))
        report(LaunchResult(grpc_port=ready.grpc.port, metrics_port=ready.metrics.port, info=info))

    try:
        app.serve(spec.config, announce)
    except (UserFacingError, OSError) as error:
        with suppress(BrokenPipeError):  # The actor stops reading once the server is ready.
            report(LaunchResult(error=str(error)))
            sys.exit(1)
        sys.exit(str(error))


if __name__ == "__main__":
    main()
