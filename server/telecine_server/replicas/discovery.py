"""Tells clients and Prometheus where the replicas are."""

from typing import Any, NamedTuple, NoReturn

import grpc

from telecine_proto import pb, rpc
from telecine_server.api.listeners import Address
from telecine_server.api.status import Context


class Listing(NamedTuple):
    grpc: Address
    metrics: Address
    is_local: bool  # On this host, and so reached by whatever name this host was.


class DiscoveryService(rpc.InferenceServiceServicer):
    def __init__(self, replicas: int) -> None:
        self.listings: list[Listing | None] = [None] * replicas
        self.info = pb.GetServerInfoResponse()

    def describe(self, info: pb.GetServerInfoResponse) -> None:
        """As the first replica does, with the context that all of them have room for."""
        if not self.info.model:
            self.info = info
        self.info.max_model_len = min(self.info.max_model_len, info.max_model_len)

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        addresses = [
            _seen_from("", each.grpc, each.is_local) if each else "" for each in self.listings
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

    def targets(self, asked_host: str) -> list[dict[str, Any]]:
        """In the format of Prometheus's HTTP service discovery."""
        return [
            {
                "targets": [_seen_from(asked_host, each.metrics, each.is_local)],
                "labels": {
                    "replica": str(number),
                    "__scheme__": "https" if each.metrics.has_tls else "http",
                },
            }
            for number, each in enumerate(self.listings)
            if each
        ]


def _seen_from(asked_host: str, address: Address, is_local: bool) -> str:
    return f"{asked_host if is_local else address.host}:{address.port}"
