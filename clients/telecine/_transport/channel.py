"""Opens the connection to a server, with its token and TLS."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc

from telecine.errors import TelecineError
from telecine_proto import rpc

TLS_SCHEME = "tls://"

_OPTIONS = [
    # Without this, a proxy set for the web would also get the calls to a server on this host.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # Each client is a connection of its own, and so takes its own turns on the server.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A host that vanishes closes no connection.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _variable(name: str) -> Callable[[], str | None]:
    return lambda: os.environ.get(f"TELECINE_{name}") or None


@dataclass(frozen=True)
class Credentials:
    """Each defaults to the environment variable of its name, such as TELECINE_TLS_CA."""

    token: str | None = field(default_factory=_variable("TOKEN"), repr=False)
    tls_ca: str | Path | None = field(default_factory=_variable("TLS_CA"))
    """The authority that signed the server's certificate, if the system does not trust it."""
    tls_cert: str | Path | None = field(default_factory=_variable("TLS_CERT"))
    """With `tls_key`, this client's own certificate, for mutual TLS."""
    tls_key: str | Path | None = field(default_factory=_variable("TLS_KEY"))


def open_channel(address: str, credentials: Credentials, named: str) -> grpc.aio.Channel:
    """A replica's certificate is checked against the address that the user `named`."""
    if not address.startswith(TLS_SCHEME):
        return grpc.aio.insecure_channel(address, _OPTIONS)
    if bool(credentials.tls_cert) != bool(credentials.tls_key):
        raise TelecineError("mutual TLS needs both TELECINE_TLS_CERT and TELECINE_TLS_KEY")
    files = credentials.tls_ca, credentials.tls_key, credentials.tls_cert
    tls = grpc.ssl_channel_credentials(
        *(Path(each).read_bytes() if each else None for each in files)
    )
    name = [("grpc.default_authority", named.removeprefix(TLS_SCHEME))] * (address != named)
    return grpc.aio.secure_channel(address.removeprefix(TLS_SCHEME), tls, [*_OPTIONS, *name])


def make_stub(
    channel: grpc.aio.Channel, credentials: Credentials, timeout: float | None
) -> "rpc.InferenceServiceAsyncStub":
    """Every call carries the token. All but the evaluation stream have the timeout."""
    token = (credentials.token or "").strip()
    if not re.fullmatch("[!-~]*", token):
        raise TelecineError("the token may hold only ASCII characters, with no spaces")
    stub = rpc.InferenceServiceStub(channel)
    headers = [("authorization", f"Bearer {token}")] if token else None
    for name, method in vars(stub).copy().items():
        deadline = None if name == "Evaluate" else timeout
        setattr(stub, name, partial(method, metadata=headers, timeout=deadline))
    return stub
