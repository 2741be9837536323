"""What a replica's process is told, and what it says back."""

from pydantic import BaseModel, Field

from telecine_server.config import Settings


class Launch(BaseModel):
    settings: Settings
    token: str | None = Field(repr=False)
    folder: str  # That relative paths start from.
    place_on_host: int  # From 0, among the settings' replicas_on_host.
    gpus_on_host: list[str | None]  # The first GPU of each of those replicas.


class Outcome(BaseModel):
    error: str | None = None
    grpc_port: int = 0
    metrics_port: int = 0
    info: str = ""  # A GetServerInfoResponse, as JSON.
