"""Which replica takes which video."""

import heapq
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from telecine._transport.scheduler import AffinityScheduler, Job, home

NAMES = [f"replica {n}" for n in range(8)]


def play(jobs, names, at_once, deaths=(), work_stealing=True):
    """Each job's payload is its seconds. Returns who finished each, and when the last did."""
    scheduler, live, deaths = (
        AffinityScheduler(len(jobs), at_once, work_stealing),
        list(names),
        sorted(deaths),
    )
    for job in jobs:
        scheduler.add(job)
    now, running, done = 0, [], {}
    while scheduler.unfinished:
        for name, job in scheduler.schedule(live):
            heapq.heappush(running, (now + job.payload, job.key, name, job))
        assert max(Counter(name for _, _, name, _ in running).values()) <= at_once
        if deaths and deaths[0] < running[0][0] and len(live) > 1:
            now, dead = max(now, deaths.pop(0)), live.pop()
            for entry in [entry for entry in running if entry[2] == dead]:
                running.remove(entry)
                scheduler.requeue(dead, entry[3])
            heapq.heapify(running)
        else:
            now, key, name, _ = heapq.heappop(running)
            assert key not in done
            done[key] = name
            scheduler.finish(name)
    return done, now


def jobs_of(seconds, holders=None):
    return [Job(s, str(n), [holders[str(n)]] if holders else ()) for n, s in enumerate(seconds)]


durations = st.lists(st.integers(1, 100), min_size=1, max_size=80)


@given(durations, st.integers(1, 8), st.integers(1, 8), st.lists(st.integers(0, 300)))
def test_every_job_is_finished_once_whoever_dies(seconds, replicas, at_once, deaths):
    done, _ = play(jobs_of(seconds), NAMES[:replicas], at_once, deaths)
    assert len(done) == len(seconds)


@given(durations, st.integers(1, 8))
def test_no_replica_idles_while_a_job_waits(seconds, replicas):
    _, end = play(jobs_of(seconds), NAMES[:replicas], 1)
    assert end <= sum(seconds) / replicas + max(seconds)


@given(durations, st.integers(1, 8))
def test_without_work_stealing_every_job_goes_home(seconds, at_once):
    done, _ = play(jobs_of(seconds), NAMES, at_once, work_stealing=False)
    assert all(name == home(key, NAMES) for key, name in done.items())


def test_a_small_run_is_spread_evenly():
    done, _ = play(jobs_of([1] * 16), NAMES, 8)
    assert set(Counter(done.values()).values()) == {2}


def test_a_rerun_follows_the_files_and_new_replicas_still_help():
    first, _ = play(jobs_of([10] * 400), NAMES[:4], 8)
    assert sum(name == home(key, NAMES[:4]) for key, name in first.items()) > 360
    assert play(jobs_of([1] * 400, first), NAMES[:4], 8)[0] == first
    assert min(Counter(play(jobs_of([1] * 400, first), NAMES, 8)[0].values()).values()) > 30


@given(st.text())
def test_only_a_lost_replicas_keys_move(key):
    assert home(key, reversed(NAMES)) == home(key, NAMES)
    assert home(key, NAMES) in (NAMES[0], home(key, NAMES[1:]))
