"""Beyond loopback, the client sends nothing in clear unless the user allows it."""

from dataclasses import replace

import grpc
import pytest

from telecine import AsyncClient, Client, Credentials, RequestError
from telecine._transport import channel
from telecine._transport.connection import ServerConnection
from tests.support.questions import write_questions
from tests.support.scripted import scripted_server_thread

REMEDY = "TELECINE_ALLOW_CLEARTEXT=1"
# No test here connects to any of these.
ELSEWHERE = [
    "192.0.2.1:50051",
    "gpu-host.invalid:50051",
    "gpu-host.invalid",
    "[2001:db8::1]:50051",
    "localhost.invalid:50051",
    "127.0.0.1.invalid:50051",
    "dns:///gpu-host.invalid:50051",
    "dns://192.0.2.1/localhost:50051",
    "ipv4:127.0.0.1:1,192.0.2.1:50051",
]
HERE = ["127.0.0.1:1", "127.8.0.1:1", "LocalHost:1", "[::1]:1", "0.0.0.0:1", "[::]:1", "unix:a"]


@pytest.fixture
def dialled(monkeypatch):
    """The addresses that were opened in clear. Each leads to the first, which must be loopback."""
    addresses, connect = [], grpc.aio.insecure_channel

    def record(address, options):
        addresses.append(address)
        assert addresses[0].startswith("127.0.0.1:")
        return connect(addresses[0], options)

    monkeypatch.setattr(channel.grpc.aio, "insecure_channel", record)
    return addresses


@pytest.mark.parametrize("address", ELSEWHERE)
def test_another_host_takes_tls_or_the_users_choice(address, monkeypatch, dialled):
    with pytest.raises(RequestError, match=REMEDY):
        Client(["127.0.0.1:1", address])
    assert AsyncClient(f"tls://{address}").address
    assert AsyncClient(address, Credentials(allow_cleartext=True)).address
    monkeypatch.setenv("TELECINE_ALLOW_CLEARTEXT", "0")
    assert not Credentials().allow_cleartext
    monkeypatch.setenv("TELECINE_ALLOW_CLEARTEXT", "1")
    assert AsyncClient(address).address
    assert dialled == []


@pytest.mark.parametrize("address", HERE)
def test_this_host_takes_neither(address):
    assert AsyncClient(address).address == address


def test_the_commands_refuse_before_they_connect(cli, tmp_path, dialled):
    (video := tmp_path / "clip.mp4").write_bytes(b"never read")
    table = write_questions(tmp_path / "questions.csv", [video])
    for command in ("ask", video, "?"), ("eval", "video-mme", table, "--out", tmp_path / "run"):
        (line,) = cli(*command, "--server", ELSEWHERE[0], ok=False).stderr.splitlines()
        assert REMEDY in line
    assert dialled == []


def test_a_listed_replica_takes_the_same_choice(tmp_path, monkeypatch, dialled):
    describe = ServerConnection.info

    async def list_a_replica(connection):
        info = await describe(connection)
        return replace(info, replicas=[ELSEWHERE[0]]) if connection.address == dialled[0] else info

    monkeypatch.setattr(ServerConnection, "info", list_a_replica)
    with scripted_server_thread(tmp_path) as server:
        with Client(server.address) as client, pytest.raises(RequestError, match="lists the rep"):
            client.ask("Hello")
        assert dialled == [server.address]
        with Client(server.address, Credentials(allow_cleartext=True)) as client:
            assert client.ask("Hello").text == "A"
        assert dialled[-1] == ELSEWHERE[0]
