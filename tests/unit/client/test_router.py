"""Affinity, work stealing, fail-over and rejoining, on servers that exist only in memory."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest

from telecine import MediaId, RequestError, ServerInfo
from telecine._transport import replicas
from telecine._transport.replicas import ReplicaSet
from telecine._transport.router import Router
from telecine._transport.scheduler import home
from telecine._transport.uploads import FileHasher
from telecine.errors import NotSentError
from telecine.evals.group import Group
from telecine.types import Video

INFO = ServerInfo("1", "model", "digest", "engine", "cpu", "float32", "float32", 1024, [])
FILES = [MediaId(f"video {n}") for n in range(24)]
GROUPS = [Group(str(n), 0, [], Video(file)) for n, file in enumerate(FILES)]


@dataclass(eq=False)
class FakeServer:
    address: str
    description: ServerInfo = INFO
    is_up: bool = True
    files: set = field(default_factory=set)

    async def info(self):
        await self.ping()
        return self.description

    async def locate(self, media_ids):
        return self.files.intersection(media_ids)

    async def ping(self):
        await asyncio.sleep(0)
        if not self.is_up:
            raise NotSentError("UNAVAILABLE", f"{self.address} is down")
        return self.address


@pytest.fixture
def servers():
    return {address: FakeServer(address) for address in ("a:1", "b:1", "c:1")}


@pytest.fixture
async def make_router(servers, monkeypatch):
    monkeypatch.setattr(replicas, "_POLL_SECONDS", 0.001)
    made = []

    def make(*seeds, reconnect_seconds=0):
        def connect(address, seed):
            return servers[address]

        made.append(ReplicaSet(seeds or list(servers), connect, reconnect_seconds))
        return Router(made[-1], FileHasher())

    yield make
    for each in made:
        each.close()


async def by_call(router):
    """Returns the address that served each file."""
    return {file.id: await router.call([file], FakeServer.ping) for file in FILES}


async def by_run(router, at_once=2, work_stealing=False):
    served = {}

    async def work(group, name, server):
        address = await server.ping()
        assert group.source.id not in served
        served[group.source.id] = address

    await router.run(GROUPS, work, at_once, work_stealing)
    return served


def homes(names):
    return {file.id: home(file.id, names) for file in FILES}


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


both_ways = pytest.mark.parametrize("route", [by_call, by_run])


@both_ways
async def test_a_file_goes_to_its_home_whatever_the_order_of_addresses(route, make_router, servers):
    assert set(homes(servers).values()) == set(servers)
    assert await route(make_router()) == homes(servers)
    assert await route(make_router(*reversed(servers))) == homes(servers)


async def test_a_request_goes_by_its_first_file_and_those_with_none_take_turns(make_router):
    router = make_router()
    for first, address in (await by_call(router)).items():
        assert await router.call([MediaId(first), *FILES], FakeServer.ping) == address
    turns = Counter([await router.call([], FakeServer.ping) for _ in range(6)])
    assert list(turns.values()) == [2, 2, 2]


@both_ways
async def test_a_lost_replicas_files_move_until_it_is_back(route, make_router, servers, caplog):
    router = make_router()
    await router.replicas.ready()
    servers["b:1"].is_up = False
    assert await route(router) == homes(["a:1", "c:1"])
    assert caplog.messages == ["lost b:1, whose work moves to the others"]
    servers["b:1"].is_up = True
    await until(lambda: "b:1" in router.replicas.live)
    assert await route(router) == homes(servers)


async def test_idle_replicas_take_the_work_of_a_stuck_one(make_router):
    router, served = make_router(), Counter()

    async def work(group, name, server):
        served[name] += 1
        if name == "a:1":
            await until(lambda: served.total() == len(GROUPS))

    await router.run(GROUPS, work, at_once=1)
    assert served["a:1"] == 1


async def test_a_run_sends_each_file_to_the_replica_that_has_it(make_router, servers):
    holders = {file.id: list(servers)[n % 3] for n, file in enumerate(FILES)}
    for key, address in holders.items():
        servers[address].files.add(key)
    assert await by_run(make_router(), at_once=8, work_stealing=True) == holders != homes(servers)


@both_ways
async def test_with_none_left_a_client_waits_as_long_as_it_was_told(route, make_router, servers):
    routers = [make_router("a:1", reconnect_seconds=seconds) for seconds in (0, 0.01, 10)]
    for router in routers:
        await router.replicas.ready()
    servers["a:1"].is_up = False
    waiting = asyncio.create_task(route(routers[2]))
    with pytest.raises(RequestError, match="is down"):
        await route(routers[0])
    with pytest.raises(RequestError, match=r"did not come back within 0\.01 s"):
        await route(routers[1])
    assert not waiting.done()
    servers["a:1"].is_up = True
    assert await waiting == await route(routers[0]) == homes(["a:1"])


async def test_a_server_that_has_never_answered_is_not_waited_for(make_router, servers):
    servers["b:1"].is_up = False
    with pytest.raises(RequestError, match="b:1 is down"):
        await by_call(make_router(reconnect_seconds=600))


@pytest.mark.parametrize(("code", "tries"), [("UNAVAILABLE", 4), ("INVALID_ARGUMENT", 1)])
async def test_a_request_is_retried_only_for_a_lost_server_and_not_forever(
    make_router, code, tries
):
    calls = []

    async def fail(*arguments):
        calls.append(arguments)
        raise RequestError(code, "it failed")

    with pytest.raises(RequestError, match="it failed"):
        await make_router(reconnect_seconds=10).call(FILES[:1], fail)
    assert len(calls) == tries
    with pytest.raises(RequestError, match="it failed"):
        await make_router(reconnect_seconds=10).run(GROUPS[:1], fail, at_once=1)
    assert len(calls) == 2 * tries


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_digest", "other"),
        ("dtype", "bfloat16"),
        ("vision_dtype", "bfloat16"),
        ("options", {"a": "b"}),
        ("max_model_len", 512),
    ],
)
async def test_servers_that_could_answer_differently_are_refused(make_router, servers, name, value):
    servers["c:1"].description = replace(INFO, **{name: value})
    with pytest.raises(RequestError, match=f"c:1 and a:1 differ in {name}"):
        await by_call(make_router())


async def test_a_server_that_returns_with_another_model_is_left_out(make_router, servers, caplog):
    among_others, alone = make_router(), make_router("b:1", reconnect_seconds=10)
    await asyncio.gather(among_others.replicas.ready(), alone.replicas.ready())
    servers["b:1"].is_up = False
    waiting = asyncio.create_task(by_call(alone))
    await by_call(among_others)
    servers["b:1"].description = replace(INFO, model_digest="other")
    servers["b:1"].is_up = True
    with pytest.raises(RequestError, match="came back with another model_digest"):
        await waiting
    await until(lambda: "left out: the server at b:1 came back" in caplog.text)
    assert await by_call(among_others) == homes(["a:1", "c:1"])


async def test_listed_replicas_keep_their_files_when_their_addresses_change(make_router, servers):
    servers["b:1"].description = replace(INFO, max_model_len=2048)  # Listed ones may differ so.
    servers["a:9"] = listing = FakeServer("a:9", replace(INFO, replicas=[":1", "b:1", ""]))
    router = make_router("a:9")
    addresses = {"replica 0": "a:1", "replica 1": "b:1"}
    assert await by_call(router) == {key: addresses[name] for key, name in homes(addresses).items()}

    servers["b:1"].is_up = False
    servers["d:1"] = FakeServer("d:1")
    listing.description = replace(INFO, replicas=[":1", "d:1", "c:1"])
    await by_call(router)
    addresses |= {"replica 1": "d:1", "replica 2": "c:1"}
    await until(lambda: len(router.replicas.live) == 3)
    assert await by_call(router) == {key: addresses[name] for key, name in homes(addresses).items()}


async def test_listed_replicas_are_reached_over_tls_if_their_list_was():
    seed, opened = "tls://front:9", {}

    def connect(address, via):
        opened[address] = via
        return FakeServer(address, replace(INFO, replicas=[":1", "b:2"] if address == seed else []))

    replica_set = ReplicaSet([seed], connect, reconnect_seconds=0)
    await replica_set.ready()
    replica_set.close()
    assert opened == dict.fromkeys([seed, "tls://front:1", "tls://b:2"], seed)


async def test_cancelling_a_run_cancels_its_work_and_starts_no_more(make_router):
    started, cancelled = [], []

    async def work(group, name, server):
        started.append(group.id)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(group.id)

    run = asyncio.create_task(make_router().run(GROUPS, work, at_once=2))
    await until(lambda: started)
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert sorted(cancelled) == sorted(started)
    assert len(started) == 6


async def test_a_cancel_from_elsewhere_ends_a_run_with_an_error(make_router):
    async def work(group, name, server):
        raise asyncio.CancelledError

    with pytest.raises(RequestError, match="cancelled"):
        await asyncio.wait_for(make_router().run(GROUPS, work, at_once=2), 10)
