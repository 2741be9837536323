"""Opens the connection to a server, with its token and TLS."""

import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc

from telecine.errors import CleartextError, TelecineError
from telecine.types import TLS_SCHEME
from telecine_proto import rpc

_OPTIONS: list[tuple[str, int | str]] = [
    # Without this, a proxy set for the web would also get the calls to a server on this host.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # The server is fair among connections, so each client gets a connection of its own.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Pings detect a host that has vanished without closing its connections.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _from_environment(name: str) -> Callable[[], str | None]:
    return lambda: os.environ.get(f"TELECINE_{name}") or None


@dataclass(frozen=True)
class Credentials:
    """A client's secrets and TLS. Each field defaults to its variable, such as TELECINE_TLS_CA."""

    token: str | None = field(default_factory=_from_environment("TOKEN"), repr=False)
    tls_ca: str | Path | None = field(default_factory=_from_environment("TLS_CA"))
    """The authority that signed the server's certificate, if the system does not trust it."""
    tls_cert: str | Path | None = field(default_factory=_from_environment("TLS_CERT"))
    """With `tls_key`, this client's own certificate, for mutual TLS."""
    tls_key: str | Path | None = field(default_factory=_from_environment("TLS_KEY"))
    allow_cleartext: bool = field(
        default_factory=lambda: os.environ.get("TELECINE_ALLOW_CLEARTEXT") == "1"
    )
    """Whether servers on other hosts may be used without TLS."""
    cache_salt: str | None = field(default_factory=_from_environment("CACHE_SALT"), repr=False)
    """For each query that has no `cache_salt` of its own."""


def is_this_host(host: str) -> bool:
    """Whether a connection to `host` stays on loopback. No name is looked up."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def check_address(address: str, credentials: Credentials, seed: str) -> None:
    """Raises if calls to the address would cross a network in clear, unless the user allows it."""
    if credentials.allow_cleartext or address.startswith((TLS_SCHEME, "unix:")):
        return
    if is_this_host(re.sub(r":\d+\Z", "", address.removeprefix("dns:///"))):
        return
    subject = address if address == seed else f"{seed} lists the replica {address}, which"
    raise CleartextError(
        "UNAUTHENTICATED",
        f"{subject} is not on loopback, and would get the token, prompts and files unencrypted: "
        f"serve with TLS and connect to {TLS_SCHEME}{seed}, or set TELECINE_ALLOW_CLEARTEXT=1",
    )


def open_channel(address: str, credentials: Credentials, seed: str) -> grpc.aio.Channel:
    """Opens a channel. A replica's certificate is checked against `seed`, the user's address."""
    check_address(address, credentials, seed)
    if not address.startswith(TLS_SCHEME):
        return grpc.aio.insecure_channel(address, _OPTIONS)
    if bool(credentials.tls_cert) != bool(credentials.tls_key):
        raise TelecineError("mutual TLS needs both TELECINE_TLS_CERT and TELECINE_TLS_KEY")
    files = credentials.tls_ca, credentials.tls_key, credentials.tls_cert
    tls = grpc.ssl_channel_credentials(
        *(Path(each).read_bytes() if each else None for each in files)
    )
    options = list(_OPTIONS)
    if address != seed:
        options.append(("grpc.default_authority", seed.removeprefix(TLS_SCHEME)))
    return grpc.aio.secure_channel(address.removeprefix(TLS_SCHEME), tls, options)


def make_stub(
    channel: grpc.aio.Channel, credentials: Credentials, timeout: float | None
) -> "rpc.InferenceServiceAsyncStub":
    """Returns a stub whose calls carry the token and, except for Evaluate, the timeout."""
    token = (credentials.token or "").strip()
    if not re.fullmatch("[!-~]*", token):
        raise TelecineError("the token may hold only ASCII characters, with no spaces")
    stub = rpc.InferenceServiceStub(channel)
    headers = [("authorization", f"Bearer {token}")] if token else None
    for name, method in vars(stub).copy().items():
        deadline = None if name == "Evaluate" else timeout
        setattr(stub, name, partial(method, metadata=headers, timeout=deadline))
    return stub
