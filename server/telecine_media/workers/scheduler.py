"""Decides which decoder gets each waiting job: in turn, and by measured speed."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from telecine_media.turns import FairQueue, Turn

# A decoder's pace is its seconds for a unit of work, as a moving average with this weight.
_SMOOTHING = 0.25
# A decoder's pace is measured again once the other has done this many jobs without it.
_STALE_AFTER_JOBS = 64


@dataclass(eq=False)
class Job:
    """A piece of work for one worker: which decoders may run it, and what it costs."""

    # With two, the first gets the job only if it would finish no later than the second.
    decoders: Sequence[str]
    fallback: str | None = None  # Gets the job while all of those are down.
    kind: Hashable = None  # Jobs of one kind have about the same pace.
    work: float = 0  # The pixels to decode.
    device_bytes: int = 0  # The most that a GPU decoder needs for it.
    decoder: str | None = None  # The one that got it.
    turn: Turn = field(default_factory=Turn.current)
    is_spare: bool = False  # Whether it runs on a spare worker.


class Scheduler:
    """Assigns jobs to decoders. It only keeps the books: the pool runs the jobs."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}  # How many jobs each decoder runs at once.
        # How many more it runs for callers that have no job running, since a job may take minutes.
        self.spares: dict[str, int] = {}
        self.device_bytes: dict[str, int] = {}  # What a GPU decoder's running jobs may need.
        self.down: set[str] = set()
        self.waiting = FairQueue[Job]()
        self._running: list[Job] = []
        self._paces: dict[tuple[str, Hashable], float] = {}  # By decoder and kind of job.
        self._next_trial = Counter[tuple[str, Hashable]]()  # In jobs that the other decoder does.

    def assign(self) -> list[Job]:
        """Assigns every waiting job that can start now, and returns those jobs."""
        started = self._assign_to_workers()
        return started + self._assign_to_spares()

    def _assign_to_workers(self) -> list[Job]:
        started, full = [], set[str]()
        queued_seconds: dict[str, float] = dict.fromkeys(self.sizes, 0.0)
        for job in self.waiting:
            if sum(not other.is_spare for other in self._running) == sum(self.sizes.values()):
                break
            *others, last = self._candidates(job)
            seconds = self._seconds(last, job) or 0.0
            due = queued_seconds[last] / self.sizes[last] + seconds
            in_time = [name for name in others if self._finishes_within(name, job, due)]
            free = (name for name in (*in_time, last) if name not in full)
            decoder = next((name for name in free if self._has_room(name, job)), None)
            if decoder:
                started.append(self._start(job, decoder))
            else:
                full.add(last)  # Smaller jobs behind this one must not starve it.
                queued_seconds[last] += seconds
        for job in started:
            self.waiting.take(job)
        return started

    def _assign_to_spares(self) -> list[Job]:
        started, busy = [], {job.turn.caller for job in self._running}
        for job in self.waiting.heads():
            name = self._candidates(job)[-1]
            in_use = sum(other.is_spare and other.decoder == name for other in self._running)
            if job.turn.caller not in busy and in_use < self.spares.get(name, 0):
                job.is_spare = True
                self.waiting.take(job)
                started.append(self._start(job, name))
        return started

    def _candidates(self, job: Job) -> list[str]:
        up = [name for name in job.decoders if name not in self.down]
        return up or [job.fallback or job.decoders[0]]

    def trial(self, job: Job) -> Job | None:
        """Returns an assigned copy of a job, if the decoder that did not get it needs measuring.

        The copy's frames are thrown away, so a decoder that turns out to be slow delays nothing.
        """
        name = job.decoders[0]
        if len(job.decoders) == 1 or job.decoder == name:
            return None
        key = name, job.kind
        self._next_trial[key] -= 1
        if self._next_trial[key] > 0 or name in self.down or not self._has_room(name, job):
            return None
        self._next_trial[key] = _STALE_AFTER_JOBS
        self._paces.pop(key, None)
        copy = Job([name], None, job.kind, job.work, job.device_bytes)
        return self._start(copy, name)

    def record(self, job: Job, seconds: float | None) -> None:
        """Updates a decoder's pace with a finished job's time. None means that the job failed."""
        if not (job.decoder and job.work):
            return
        key = job.decoder, job.kind
        self._next_trial[key] = _STALE_AFTER_JOBS
        if seconds is None:
            self._paces.pop(key, None)
            return
        latest = seconds / job.work
        pace = self._paces.get(key, latest)
        pace += _SMOOTHING * (latest - pace)
        # A GPU that the model has made busy loses its work at once, and wins it back slowly.
        self._paces[key] = max(pace, latest) if job.decoder in self.device_bytes else pace

    def release(self, job: Job) -> None:
        if job.decoder:
            self._running.remove(job)
        else:
            self.waiting.remove(job)

    def _start(self, job: Job, decoder: str) -> Job:
        job.decoder = decoder
        self._running.append(job)
        return job

    def _has_room(self, name: str, job: Job) -> bool:
        running = (other for other in self._running if not other.is_spare)
        needs = [other.device_bytes for other in running if other.decoder == name]
        total = sum(needs) + job.device_bytes
        return len(needs) < self.sizes[name] and total <= self.device_bytes.get(name, total)

    def _seconds(self, name: str, job: Job) -> float | None:
        pace = self._paces.get((name, job.kind))
        return None if pace is None else pace * job.work

    def _finishes_within(self, name: str, job: Job, due: float) -> bool:
        seconds = self._seconds(name, job)
        return seconds is not None and seconds <= due
