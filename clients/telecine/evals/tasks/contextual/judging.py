"""Has a model judge a run's answers. Each judge's replies are kept as a nested run."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter

from telecine.errors import TelecineError
from telecine.evals.backends.connection import Connection
from telecine.evals.files import digest, read_json, write_json
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Item
from telecine.evals.options import Target
from telecine.evals.store import Run, RunFolder, open_run
from telecine.evals.tasks.contextual import verdicts
from telecine.evals.tasks.contextual.dataset import Saved
from telecine.evals.tasks.contextual.options import JUDGE_MAX_TOKENS, JudgeOptions
from telecine.evals.templates import fill, read_template
from telecine.types import Image, Message, Query


@dataclass(frozen=True)
class Judge:
    """A model that judges answers, and how it is asked."""

    target: Target
    template: str
    sees_image: bool
    max_tokens: int

    @classmethod
    def of(cls, target: Target, options: JudgeOptions) -> Self:
        template = verdicts.RUBRIC
        if options.prompt:
            template = read_template(options.prompt, verdicts.BLANKS)
        return cls(target, template, options.image, options.max_tokens or JUDGE_MAX_TOKENS)


class Verdict(NamedTuple):
    accepted: bool | None  # None if both replies were unreadable.
    reasoning: str


class JudgeRun:
    """One judge's verdicts on a run."""

    def __init__(self, run: Run, name: str) -> None:
        self.name, self._answers, self._replies = name, run, Run(run.path / "judges" / name)

    @property
    def settings(self) -> dict[str, Any]:
        server = self._replies.metadata.server
        model = server.model if server else None
        return {"name": self.name, "model": model, **self._replies.settings}

    @property
    def failures(self) -> dict[str, str]:
        return self._replies.failures

    def verdict(self, url: str) -> Verdict | None:
        """Returns None if the judge has not replied."""
        if not (answer := self._answers.answer(url)):
            return None
        if not answer.text.strip():
            return Verdict(False, "An empty answer is not put to the judge.")
        replies = [self._replies.answer(key) for key in (url, _retry_id(url))]
        texts = [reply.text for reply in replies if reply]
        accepted = verdicts.read_verdict(texts[-1]) if texts else None
        if accepted is None and len(texts) < len(replies):
            return None
        return Verdict(accepted, "\n\nAsked again:\n".join(texts))

    def readable_verdicts(self, items: Sequence[Saved]) -> dict[str, bool]:
        """By URL, whether each answer that has a readable verdict was accepted."""
        accepted = {}
        for item in items:
            verdict = self.verdict(item.image_url)
            if item.response and verdict and verdict.accepted is not None:
                accepted[item.image_url] = verdict.accepted
        return accepted

    def is_mute(self, items: Sequence[Saved]) -> bool:
        """Whether there were answers to judge, and it gave none of them a readable verdict."""
        urls = [item.image_url for item, _ in _to_judge(items, self._answers)]
        return bool(urls) and self.readable_verdicts(items).keys().isdisjoint(urls)

    def is_cut_off(self, url: str) -> bool:
        return any(map(self._replies.is_cut_off, (url, _retry_id(url))))


def _to_judge(items: Sequence[Saved], run: Run) -> list[tuple[Saved, str]]:
    """Each item that has a reference and an answer that is not empty, with that answer."""
    return [
        (item, answer.text)
        for item in items
        if item.response and (answer := run.answer(item.image_url)) and answer.text.strip()
    ]


def leading_judge(judges: Sequence[JudgeRun], items: Sequence[Saved]) -> JudgeRun | None:
    """The judge whose verdicts score the run: the last one used that gave any."""
    return next((judge for judge in judges if not judge.is_mute(items)), None)


def judges_of(run: Run) -> list[JudgeRun]:
    """The judges of a run, beginning with the one that was used last."""
    path = run.path / "judges.json"
    names = read_json(path, TypeAdapter(list[str]), "a list of judges") if path.exists() else []
    return [JudgeRun(run, name) for name in names]


async def judge_all(
    judge: Judge, connection: Connection, items: Sequence[Saved], run: RunFolder
) -> None:
    settings = {"prompt": judge.template, "image": judge.sees_image, "max_tokens": judge.max_tokens}
    model = re.sub(r"[^\w.-]+", "-", connection.info.model.rstrip("/").rpartition("/")[2])
    name = f"{model[:60].lstrip('.')}-{digest(settings, connection.settings)[:8]}"
    generation = Generation(judge.max_tokens)

    def query(item: Saved, response: str, unreadable: str | None = None) -> Query:
        values = map(verdicts.escape_tags, (item.instruction, item.response, response))
        text = fill(judge.template, **dict(zip(verdicts.BLANKS, values, strict=True)))
        if judge.sees_image and not item.image:
            raise TelecineError("its image is missing")
        messages = [Message([Image(item.image), text] if judge.sees_image and item.image else text)]
        if unreadable is not None:
            messages += [Message(unreadable or "…", "assistant"), Message(verdicts.REMINDER)]
        return generation.query(item.image_url, messages)

    answered = _to_judge(items, run)
    with connection.open_run(run.path / "judges" / name, settings) as replies:
        first = [_single_item(i.image_url, partial(query, i, response)) for i, response in answered]
        await connection.run(first, replies, "verdicts")
        again = [
            _single_item(_retry_id(item.image_url), partial(query, item, response, reply.text))
            for item, response in answered
            if (reply := replies.answer(item.image_url))
            and verdicts.read_verdict(reply.text) is None
        ]
        await connection.run(again, replies, "unreadable verdicts")
    others = [each.name for each in judges_of(run) if each.name != name]
    write_json(run.path / "judges.json", [name, *others])


def keep_verdicts(run: RunFolder, urls: Collection[str]) -> None:
    """Withdraws every judge's replies on all other items."""
    kept = {*urls, *map(_retry_id, urls)}
    for file in run.path.glob("judges/*/run.json"):
        with open_run(file.parent, {}, {}) as replies:
            for key in [key for key in replies.latest if key not in kept and replies.answer(key)]:
                replies.withdraw(key, ["answer or reference"])


def _single_item(key: str, query: "partial[Query]") -> Group:
    return Group(key, 0, [Item.asking(key, query)])


def _retry_id(url: str) -> str:
    return f"again {url}"
