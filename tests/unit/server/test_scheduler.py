import asyncio
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from telecine_media.turns import CALLER
from telecine_server.scheduler import Demand, Gate

SIZES = {"a": 3, "b": 4, "c": 6, "huge": 20}
CAPACITY = 10


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def make_visits(visit, visits):
    """Each is a name for `visit`, the turns before it and within it, and whether it gives up."""

    async def arrive(name, delay, stay, gives_up):
        await turns(delay)
        task = asyncio.create_task(visit(name, stay))
        if gives_up:
            await turns(2)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None

    await asyncio.wait_for(asyncio.gather(*(arrive(*each) for each in visits)), 30)


@given(st.lists(st.tuples(st.sampled_from(list(SIZES)), *[st.integers(0, 9)] * 2, st.booleans())))
def test_all_get_in_within_the_capacity_and_leave_nothing_behind(visits):
    async def run():
        gate, inside = Gate(CAPACITY, max_overtakes=2), []

        async def visit(key, stay):
            async with gate.reserve(Demand(key, SIZES[key])):
                inside.append(key)
                try:
                    assert sum(map(SIZES.get, set(inside))) <= CAPACITY or len(set(inside)) == 1
                    await turns(stay)
                finally:
                    inside.remove(key)

        await make_visits(visit, visits)
        async with (
            asyncio.timeout(30),
            gate.reserve(Demand("x", 1)),
            gate.reserve(Demand("y", CAPACITY - 1)),
        ):
            pass

    asyncio.run(run())


async def order_of(gate, keys, arrival_turns):
    order = []

    async def visit(key):
        async with gate.reserve(Demand(key, 6)):
            order.append(key)
            await turns(20)

    tasks = []
    for key in keys:
        tasks.append(asyncio.create_task(visit(key)))
        await turns(arrival_turns)
    await asyncio.gather(*tasks)
    return "".join(order)


async def test_questions_on_one_video_go_in_together():
    assert await order_of(Gate(CAPACITY), "abcabcabc", 1) == "aaabbbccc"


async def test_a_steady_stream_on_one_video_does_not_starve_another():
    order = await order_of(Gate(CAPACITY, max_overtakes=5), "ab" + "a" * 50, 5)
    assert order.index("b") == 1 + 5


async def test_callers_take_turns():
    gate, order = Gate(1), []

    async def visit(caller):
        CALLER.set(caller)
        async with gate.reserve(Demand.one_slot()):
            order.append(caller)
            await turns(3)

    await asyncio.gather(*map(visit, "aaaaabbc"))
    assert "".join(order) == "aabcabaa"


@given(st.lists(st.tuples(st.sampled_from("abcd"), *[st.integers(0, 9)] * 2, st.booleans())))
def test_the_spare_capacity_is_bounded_and_given_back(visits):
    async def run():
        gate, inside = Gate(2, spare=2), Counter()

        async def visit(caller, stay):
            CALLER.set(caller)
            async with gate.reserve(Demand.one_slot()):
                inside[caller] += 1
                try:
                    assert inside.total() <= 4
                    assert inside[caller] <= 3
                    await turns(stay)
                finally:
                    inside[caller] -= 1

        await make_visits(visit, visits)
        staying = [asyncio.create_task(visit(caller, 20)) for caller in "aaaabbcd"]
        await turns(3)
        assert +inside == {"a": 2, "b": 1, "c": 1}
        await asyncio.gather(*staying)

    asyncio.run(run())
