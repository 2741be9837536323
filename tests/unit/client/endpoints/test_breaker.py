"""When the circuit breaker stops a run, over seeded patterns of failure."""

import asyncio
import random
from contextlib import suppress

import pytest

from telecine.errors import RequestError
from telecine.evals.backends.breaker import (
    FIRST_FAILURES,
    LATER_FAILURES,
    CircuitBreaker,
    FilteredError,
)
from telecine.evals.store import RunStopped

BROKEN, FILTERED = RequestError("UNKNOWN", "broken"), FilteredError("filtered")
GROUPS = [f"video {number}" for number in range(40)]


async def run(failure_of, seed=0, **history):
    """Asks three questions on each group. Returns the groups sent, and whether the run stopped."""
    breaker, rng, sent = CircuitBreaker(**history), random.Random(seed), []
    in_flight = 0

    async def ask(group):
        nonlocal in_flight
        with suppress(RequestError):
            async with breaker.asking(group):
                assert breaker.answers or not in_flight or len(set(sent)) >= LATER_FAILURES
                sent.append(group)
                in_flight += 1
                for _ in range(rng.randint(1, 4)):
                    await asyncio.sleep(0)
                in_flight -= 1
                if failure := failure_of(group):
                    raise failure

    asking = (ask(group) for group in GROUPS for _ in range(3))
    ends = await asyncio.gather(*asking, return_exceptions=True)
    assert all(end is None or isinstance(end, RunStopped) for end in ends), ends
    return sent, any(ends)


@pytest.mark.parametrize(
    ("failure", "limit"), [(BROKEN, FIRST_FAILURES), (FILTERED, LATER_FAILURES)]
)
async def test_a_fault_of_every_question_costs_one_question_of_a_few_groups(failure, limit):
    assert await run(lambda group: failure) == (GROUPS[:limit], True)


@pytest.mark.parametrize("seed", range(30))
async def test_a_few_bad_groups_stop_nothing_wherever_they_come(seed):
    rng = random.Random(seed)
    failures = dict.fromkeys(rng.sample(GROUPS[:10], 6), FILTERED)
    failures |= dict.fromkeys(rng.sample(GROUPS[:4], FIRST_FAILURES - 1), BROKEN)
    sent, has_stopped = await run(failures.get, seed)
    assert (sorted(sent), has_stopped) == (sorted(GROUPS * 3), False)


async def test_a_fault_that_begins_part_way_stops_the_run():
    turns = iter(range(5))
    _, has_stopped = await run(lambda group: BROKEN if next(turns, None) is None else None)
    assert has_stopped


async def test_groups_that_failed_before_do_not_stop_a_resumed_run():
    sent, has_stopped = await run(lambda group: BROKEN, old_failures=GROUPS[2:])
    assert (len(sent), has_stopped) == (3 * len(GROUPS), False)


async def test_a_cancelled_first_question_gives_its_turn_to_the_next():
    breaker, entered = CircuitBreaker(), asyncio.Queue()

    async def ask(group):
        async with breaker.asking(group):
            entered.put_nowait(group)
            await asyncio.Event().wait()

    tasks = {group: asyncio.create_task(ask(group)) for group in GROUPS[:2]}
    for group, task in tasks.items():
        assert await entered.get() == group
        task.cancel()
