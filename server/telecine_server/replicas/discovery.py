"""Tells clients and Prometheus where the replicas are."""

from typing import Any, NamedTuple, NoReturn

import grpc

from telecine_proto import pb, rpc
from telecine_server.api.listeners import Address
from telecine_server.api.status import Context


class ReplicaAddresses(NamedTuple):
    """Where one ready replica listens."""

    grpc: Address
    metrics: Address
    is_local: bool  # It is on this host, so a caller reaches it by the name it used for this host.


class DiscoveryService(rpc.InferenceServiceServicer):
    """Answers GetServerInfo with the replicas' addresses, and refuses every other call."""

    def __init__(self, replicas: int) -> None:
        self.replicas: list[ReplicaAddresses | None] = [None] * replicas  # None while it is down.
        self.info = pb.GetServerInfoResponse()

    def add_info(self, info: pb.GetServerInfoResponse) -> None:
        """Keeps the first replica's description, with the shortest context of any."""
        if not self.info.model:
            self.info = info
        self.info.max_model_len = min(self.info.max_model_len, info.max_model_len)

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        addresses = [
            _address_for_caller("", each.grpc, each.is_local) if each else ""
            for each in self.replicas
        ]
        info = pb.GetServerInfoResponse(replicas=addresses)
        info.MergeFrom(self.info)
        return info

    async def _refuse(self, request: object, context: Context) -> NoReturn:
        await context.abort(
            grpc.StatusCode.FAILED_PRECONDITION,
            "this address only lists replicas: call one of those in GetServerInfo",
        )

    FindMedia = LocateMedia = UploadMedia = PlanFrames = PreviewFrames = Transcribe = _refuse  # type: ignore[assignment]
    Generate = Evaluate = _refuse  # type: ignore[assignment]

    def targets(self, this_host: str) -> list[dict[str, Any]]:
        """Lists the metrics pages, in the format of Prometheus's HTTP service discovery."""
        return [
            {
                "targets": [_address_for_caller(this_host, each.metrics, each.is_local)],
                "labels": {
                    "replica": str(number),
                    "__scheme__": "https" if each.metrics.has_tls else "http",
                },
            }
            for number, each in enumerate(self.replicas)
            if each
        ]


def _address_for_caller(this_host: str, address: Address, is_local: bool) -> str:
    return f"{this_host if is_local else address.host}:{address.port}"
