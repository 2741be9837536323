"""The server's bearer token, which listening beyond loopback requires, and its TLS."""

import hmac
import ipaddress
import logging
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from telecine_server.config import ServerConfig
from telecine_server.errors import CannotStart

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "TELECINE_TOKEN"
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class AuthConfig:
    """The server's bearer token and TLS files."""

    token: str | None = field(repr=False)
    certificate: Path | None
    key: Path | None
    client_ca: Path | None

    @classmethod
    def load(cls, config: ServerConfig) -> "AuthConfig":
        certificate, key, client_ca = config.tls_cert, config.tls_key, config.tls_client_ca
        # Taken out of the environment, so that the decoders and the engine never have it.
        token = os.environ.pop(TOKEN_VARIABLE, "").strip() or None
        if config.token_file:
            token = config.token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
        if token is not None and not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", token):
            raise CannotStart(
                f"the token must be {_SHORTEST_TOKEN} or more ASCII characters, with no spaces"
            )
        if bool(certificate) != bool(key) or (client_ca and not key):
            raise CannotStart("TLS needs both --tls-cert and --tls-key")
        auth = cls(token, certificate, key, client_ca)
        auth.tls_context()  # Checks the files, where gRPC would say only that it cannot listen.
        return auth

    def check_listening(self, option: str, host: str) -> None:
        if is_loopback(host):
            return
        if not self.token:
            raise CannotStart(
                f"{option} {host} is open to other hosts, so it needs a token: set "
                f"{TOKEN_VARIABLE} or --token-file, as from `openssl rand -hex 32`"
            )
        if not self.key:
            log.warning("%s %s has no TLS, so the token crosses the network as it is", option, host)

    def accepts(self, authorization: str) -> bool:
        scheme, _, offered = authorization.partition(" ")
        return not self.token or (
            scheme.lower() == "bearer"
            and hmac.compare_digest(offered.encode(errors="replace"), self.token.encode())
        )

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.certificate and self.key):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise CannotStart(
                "the TLS files must be PEM, and the key the certificate's own, with no password"
            ) from error
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not (self.certificate and self.key):
            return None
        return grpc.ssl_server_credentials(
            [(self.key.read_bytes(), self.certificate.read_bytes())],
            self.client_ca.read_bytes() if self.client_ca else None,
            require_client_auth=bool(self.client_ca),
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
