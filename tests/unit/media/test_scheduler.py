"""The scheduler on simulated workers, whose paces are seeded and whose clock is not real."""

import heapq
import random
from collections import deque
from functools import cache
from itertools import count

import pytest

from telecine_media.turns import Turn
from telecine_media.workers.scheduler import Job, Scheduler

CPU_WORKERS, ENGINES, VIDEOS_AT_ONCE, RUNS = 16, 7, 4, 64


def simulate(decoders, gpu_pace, seed, videos=24, at_once=VIDEOS_AT_ONCE):
    """The time to read the videos, each in order and a bounded way ahead.

    A pace is seconds for a unit of work. The CPU's is 1, and `gpu_pace` is given the time.
    """
    scheduler, dice = Scheduler(), random.Random(seed)
    scheduler.sizes.update(nvdec=ENGINES, pyav=CPU_WORKERS)
    scheduler.device_bytes["nvdec"] = 1
    workers = sum(scheduler.sizes[name] for name in decoders)
    unread = deque(deque(dice.uniform(1, 150) for _ in range(RUNS)) for _ in range(videos))
    reading, finishing, done, order, now = [], [], set(), count(), 0.0
    while unread or reading:
        while unread and len(reading) < at_once:
            reading.append((unread.popleft(), deque(), Turn("", videos - len(unread))))
        for runs, started, turn in reading:
            while runs and len(started) < 2 * workers:
                started.append(Job(decoders, work=runs.popleft(), turn=turn))
                scheduler.waiting.add(started[-1])
        for assigned in scheduler.assign():
            for job in filter(None, [assigned, scheduler.trial(assigned)]):
                pace = gpu_pace(now) if job.decoder == "nvdec" else 1
                seconds = job.work * pace * dice.uniform(0.8, 1.2)
                heapq.heappush(finishing, (now + seconds, next(order), seconds, job))
        now, _, seconds, job = heapq.heappop(finishing)
        scheduler.record(job, seconds)
        scheduler.release(job)
        done.add(job)
        for _, started, _ in reading:
            while started and started[0] in done:
                started.popleft()
        reading = [video for video in reading if any(video[:2])]
    return now


@cache
def time_on_cpu_alone(at_once):
    return sum(simulate(["pyav"], None, seed, at_once=at_once) for seed in range(2))


def speed_up(gpu_pace, at_once=VIDEOS_AT_ONCE):
    shared = sum(simulate(["nvdec", "pyav"], gpu_pace, seed, at_once=at_once) for seed in range(2))
    return time_on_cpu_alone(at_once) / shared


@pytest.mark.parametrize("at_once", [1, VIDEOS_AT_ONCE])
@pytest.mark.parametrize("pace", [0.3, 1, 2, 5, 30, 1000])
def test_auto_is_never_slower_than_the_cpu(pace, at_once):
    # The margin is for the noise, which falls on other jobs in each simulation.
    assert speed_up(lambda now: pace, at_once=at_once) > 0.99


@pytest.mark.parametrize("pace", [0.3, 1, 2])
def test_it_gains_most_of_what_the_engines_could_add(pace):
    assert speed_up(lambda now: pace) > 1 + 0.7 * ENGINES / pace / CPU_WORKERS


def test_giving_each_job_to_the_first_free_worker_would_be_slower(monkeypatch):
    monkeypatch.setattr(Scheduler, "_finishes_within", lambda *_: True)
    assert speed_up(lambda now: 30) < 0.5


@pytest.mark.parametrize("paces", [(0.5, 10), (10, 0.5)], ids=["gets busy", "gets free"])
def test_it_follows_a_change_of_pace(paces):
    assert speed_up(lambda now: paces[now > 2000]) > 1.1


def test_a_large_job_is_not_starved_of_device_memory():
    scheduler = Scheduler()
    scheduler.sizes["nvdec"], scheduler.device_bytes["nvdec"] = 3, 10
    first, large, small = jobs = [Job(["nvdec"], device_bytes=size) for size in (4, 8, 2)]
    for job in jobs:
        scheduler.waiting.add(job)
    assert scheduler.assign() == [first]
    scheduler.release(first)
    assert scheduler.assign() == [large, small]


def one_worker(spares):
    scheduler = Scheduler()
    scheduler.sizes["pyav"], scheduler.spares["pyav"] = 1, spares
    return scheduler


def submit(scheduler, caller, arrival=0):
    scheduler.waiting.add(job := Job(["pyav"], turn=Turn(caller, arrival)))
    return job


def test_callers_take_turns_and_each_ones_oldest_request_goes_first():
    scheduler, order = one_worker(spares=0), []
    for turn in "a3", "a1", "a2", "a1":
        submit(scheduler, turn[0], int(turn[1]))
    while started := scheduler.assign():
        if not order:
            for turn in "b5", "b4", "c6":
                submit(scheduler, turn[0], int(turn[1]))
        order.append("{}{}".format(*started[0].turn))
        scheduler.release(*started)
    assert order == ["a1", "b4", "c6", "a1", "b5", "a2", "a3"]


def test_a_spare_worker_is_only_for_a_caller_with_no_job_running():
    scheduler = one_worker(spares=1)
    first, second = submit(scheduler, "a"), submit(scheduler, "a")
    assert scheduler.assign() == [first]
    other, third = submit(scheduler, "b"), submit(scheduler, "c")
    assert scheduler.assign() == [other]
    scheduler.release(other)
    assert scheduler.assign() == [third]
    scheduler.release(first)
    assert scheduler.assign() == [second]
