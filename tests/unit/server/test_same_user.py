"""With no token, a server answers only its own user and root."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from telecine import Client
from telecine_server.api import socket_owner as lookup
from telecine_server.api.socket_owner import Endpoint, socket_owner
from tests.support.scripted import scripted_server_thread

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")

# Its imports come first, since another user may not be able to read them.
CALL_EVERYTHING = """
import json, os, sys, grpc
from telecine_proto import pb

os.setuid(int(sys.argv[2]))
service = pb.DESCRIPTOR.services_by_name["InferenceService"]
names = [f"/{service.full_name}/{method.name}" for method in service.methods]
names += ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
names += ["/grpc.health.v1.Health/Check"]
outcomes = {}
with grpc.insecure_channel(sys.argv[1]) as channel:
    for name in names:
        try:
            list(channel.stream_stream(name)(iter([b""])))
            outcomes[name.rpartition("/")[2]] = "OK"
        except grpc.RpcError as error:
            outcomes[name.rpartition("/")[2]] = f"{error.code().name}: {error.details()}"
print(json.dumps(outcomes))
"""


def call_everything(address, user):
    command = [sys.executable, "-c", CALL_EVERYTHING, address, str(user)]
    return json.loads(subprocess.check_output(command))


def skip_without(host):
    try:
        socket.create_server((host, 0), family=family_of(host)).close()
    except OSError:
        pytest.skip(f"this host has no {host}")


def family_of(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@needs_root
def test_another_user_is_refused_every_call_but_health(tmp_path):
    with scripted_server_thread(tmp_path) as server:
        outcomes = call_everything(server.address, STRANGER)
        assert outcomes.pop("Check") == "OK"
        assert len(outcomes) == 10
        (refusal,) = set(outcomes.values())
        assert refusal.startswith("UNAUTHENTICATED: the server has no token")
        assert "TELECINE_TOKEN" in refusal


@needs_root
def test_the_user_who_started_it_and_root_are_served(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    with scripted_server_thread(tmp_path) as server, Client(server.address) as root:
        assert root.ask("Hello").text == "A"
        assert "UNAUTHENTICATED" not in str(call_everything(server.address, STRANGER))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_its_user_is_known_at_every_loopback_address(tmp_path, host):
    skip_without(host.strip("[]"))
    with (
        scripted_server_thread(tmp_path, listen=f"{host}:0") as server,
        Client(server.address) as client,
    ):
        assert client.ask("Hello").text == "A"


@pytest.fixture(params=["sock_diag", "proc"])
def only_one_way(request, monkeypatch):
    other = "search_proc" if request.param == "sock_diag" else "ask_sock_diag"
    monkeypatch.setattr(lookup, other, lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address) as client:
            ends = Endpoint.of(*client.getsockname()), Endpoint.of(*address)
            if request.param == "sock_diag" and not lookup.ask_sock_diag(*ends):
                pytest.skip("this kernel has no sock_diag")


@pytest.mark.parametrize(
    ("host", "dialled"), [("127.0.0.1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("::1",) * 2]
)
def test_a_socket_has_its_owner_only_while_it_is_open(only_one_way, host, dialled):
    skip_without(dialled if dialled == host else "::1")
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((host, 0), family=family_of(host)))
        server = Endpoint.of(*listener.getsockname()[:2])
        client = stack.enter_context(socket.create_connection((dialled, server.port)))
        stack.enter_context(listener.accept()[0])
        endpoint = Endpoint.of(*client.getsockname()[:2])
        assert socket_owner(endpoint, server) == os.geteuid()
        assert socket_owner(endpoint, server._replace(port=server.port ^ 1)) is None
        assert socket_owner(server, endpoint._replace(port=endpoint.port ^ 1)) is None  # Listening.
        client.close()
        assert socket_owner(endpoint, server) is None
