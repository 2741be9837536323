import asyncio
import os
import random

import pytest
import torch

from telecine_server.cache.tiers import DiskTier, MemoryTier
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.timing import Stopwatch

ENTRY_BYTES = 2000


def tokens_of(key):
    return torch.full((100, 10), ord(key), dtype=torch.bfloat16)


def new_cache(folder):
    """Room for one entry on the device, two on the host and three on disk."""
    cpu = torch.device("cpu")
    memory = MemoryTier("device", cpu, ENTRY_BYTES), MemoryTier("host", cpu, 2 * ENTRY_BYTES)
    return VisualCache([*memory, DiskTier(folder, int(3.5 * ENTRY_BYTES))])


def hold(cache, key, make=None):
    async def at_once():
        return tokens_of(key)

    return cache.pin(key, make or at_once, Stopwatch())


async def source_of(cache, key, make=None):
    async with hold(cache, key, make) as entry:
        assert torch.equal(entry.tokens, tokens_of(key))
    await cache.drain()
    return entry.source


async def test_an_entry_falls_through_the_tiers_and_is_raised_by_use(tmp_path):
    cache = new_cache(tmp_path)
    sources = [await source_of(cache, key) for key in "aabaacbbdea"]
    assert " ".join(sources) == "miss device miss host device miss disk device miss miss miss"


async def test_an_entry_in_use_is_not_evicted(tmp_path):
    cache = new_cache(tmp_path)
    async with hold(cache, "a"):
        for key in "bcde":
            await source_of(cache, key)
    assert await source_of(cache, "a") == "device"


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data[:-1] + b"\1", lambda data: b""]
)
async def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    await source_of(new_cache(tmp_path), "a")
    (path,) = tmp_path.glob("tokens-v1/*")
    path.write_bytes(damage(path.read_bytes()))
    assert await source_of(new_cache(tmp_path), "a") == "miss"
    assert await source_of(new_cache(tmp_path), "a") == "disk"


class StalledDisk(DiskTier):
    def __init__(self, folder):
        super().__init__(folder, 10 * ENTRY_BYTES)
        self.go_on = asyncio.Event()

    async def put(self, key, tokens):
        await self.go_on.wait()
        await super().put(key, tokens)


async def use(cache, key):
    async with hold(cache, key) as entry:
        return entry.source


async def test_no_query_waits_for_the_disk_and_draining_writes_all(tmp_path):
    disk = StalledDisk(tmp_path)
    cache = VisualCache([MemoryTier("host", torch.device("cpu"), 9 * ENTRY_BYTES), disk])
    async with asyncio.timeout(30):
        assert [await use(cache, key) for key in "aba"] == ["miss", "miss", "host"]
    assert not [*tmp_path.glob("tokens-v1/*")]
    disk.go_on.set()
    await cache.drain()
    assert [await source_of(new_cache(tmp_path), key) for key in "ab"] == ["disk", "disk"]


async def test_an_entry_on_its_way_to_the_only_tier_is_not_made_again(tmp_path):
    cache = VisualCache([disk := StalledDisk(tmp_path)])
    await use(cache, "a")
    second = asyncio.create_task(use(cache, "a"))
    await asyncio.sleep(0.01)
    disk.go_on.set()
    assert await second == "disk"


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_full_queue_holds_a_query_back_and_loses_nothing(tmp_path, is_cancelled):
    cache = VisualCache([disk := StalledDisk(tmp_path)], max_unwritten_bytes=2**20)
    await use(cache, "a")
    query = asyncio.create_task(use(cache, "b"))
    assert not (await asyncio.wait([query], timeout=0.05))[0]
    if is_cancelled:
        query.cancel()
    disk.go_on.set()
    await asyncio.wait([query])
    await cache.drain()
    assert [await source_of(new_cache(tmp_path), key) for key in "ab"] == ["disk", "disk"]


class Maker:
    def __init__(self):
        self.calls, self.cancelled, self.started = 0, False, asyncio.Event()
        self.outcome = asyncio.get_running_loop().create_future()

    async def __call__(self):
        self.calls += 1
        self.started.set()
        try:
            return await self.outcome
        except asyncio.CancelledError:
            self.cancelled = True
            raise


async def waiting_on(cache, count):
    maker = Maker()
    tasks = [asyncio.create_task(source_of(cache, "a", maker)) for _ in range(count)]
    await maker.started.wait()
    return maker, tasks


async def test_concurrent_queries_share_one_making(tmp_path):
    maker, tasks = await waiting_on(new_cache(tmp_path), 6)
    maker.outcome.set_result(tokens_of("a"))
    assert await asyncio.gather(*tasks) == ["miss"] + ["device"] * 5
    assert maker.calls == 1


async def test_the_making_outlives_the_query_that_started_it(tmp_path):
    maker, (first, second) = await waiting_on(new_cache(tmp_path), 2)
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)
    maker.outcome.set_result(tokens_of("a"))
    assert await second == "device"


async def test_the_making_stops_when_no_query_wants_it(tmp_path):
    cache = new_cache(tmp_path)
    maker, tasks = await waiting_on(cache, 2)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert await source_of(cache, "a") == "miss"
    assert maker.cancelled


async def test_a_failure_reaches_every_query_and_is_not_kept(tmp_path):
    cache = new_cache(tmp_path)
    maker, tasks = await waiting_on(cache, 3)
    maker.outcome.set_exception(failure := ValueError())
    assert await asyncio.gather(*tasks, return_exceptions=True) == [failure] * 3
    assert await source_of(cache, "a") == "miss"


async def hit_rate(folder, keys, room, questions=1):
    """Of one run on a newly started server that has only a disk tier."""
    cache = VisualCache([DiskTier(folder, int((room + 0.5) * 2200))])
    sources = [await source_of(cache, key) for key in keys for _ in range(questions)]
    assert len([*folder.glob("tokens-v1/*")]) <= room
    return sources[::questions].count("disk") / len(keys)


def videos(count, first=0):
    return [chr(0x100 + first + number) for number in range(count)]


@pytest.mark.parametrize("minutes_between", [0, 60])
@pytest.mark.parametrize("questions", [1, 3])
async def test_reruns_of_twice_the_budget_hit_half(tmp_path, questions, minutes_between):
    rates = []
    for _ in range(4):
        rates.append(await hit_rate(tmp_path, videos(40), 20, questions))
        age(tmp_path, minutes_between)
    assert rates == [0, 0.5, 0.5, 0.5]


def age(folder, minutes):
    for path in folder.glob("*/*"):
        os.utime(path, ns=(path.stat().st_mtime_ns - minutes * 60 * 10**9,) * 2)


async def test_a_rerun_in_another_order_hits_half_too(tmp_path):
    await hit_rate(tmp_path, videos(40), 20)
    age(tmp_path, 60)
    assert await hit_rate(tmp_path, random.Random(0).sample(videos(40), 40), 20) == 0.5


async def test_a_full_disk_still_takes_new_work_and_work_that_keeps_coming_back(tmp_path):
    await hit_rate(tmp_path, videos(40), 20)
    for keys, expected in (videos(15, first=100), [0, 1, 1]), (videos(15), [0, 0, 1]):
        for rate in expected:
            age(tmp_path, 60)
            assert await hit_rate(tmp_path, keys, 20) == rate


async def test_entries_are_readable_by_their_owner_only(tmp_path):
    await source_of(new_cache(tmp_path), "a")
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("tokens-v1/*")] == [0]
