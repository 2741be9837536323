"""ConTextual's items as queries: with the image or a baseline's text, and any examples."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3

from telecine.errors import TelecineError
from telecine.evals.backends.connection import Connection, connect
from telecine.evals.backends.model import Target
from telecine.evals.display import plain
from telecine.evals.files import digest
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Item
from telecine.evals.store import RunFolder
from telecine.evals.task import Benchmark
from telecine.evals.tasks.contextual import baselines, images, ocr
from telecine.evals.tasks.contextual.assessment import Assessment
from telecine.evals.tasks.contextual.dataset import Instruction, Saved, read_source, save_items
from telecine.evals.tasks.contextual.examples import pick_examples
from telecine.types import Image, Message, Query

MAX_TOKENS = 300


@dataclass(frozen=True)
class Options:
    cache: Path  # For downloaded images.
    generation: Generation = field(default_factory=lambda: Generation(MAX_TOKENS))
    images: Path | None = None
    baseline: str | None = None
    captioner: Target | None = None  # By default, the model that answers.
    shots: int = 0
    examples: Path | None = None

    def __post_init__(self) -> None:
        if self.captioner and self.baseline != baselines.CAPTIONED:
            raise TelecineError(f"--captioner needs --baseline {baselines.CAPTIONED}")
        if self.examples and not self.shots:
            raise TelecineError("--examples needs --shots")


class ConTextual(Benchmark):
    title = "ConTextual"

    def __init__(self, data: Path, options: Options, assessment: Assessment) -> None:
        self._options, self._assessment = options, assessment
        source = read_source(data)
        pool = read_source(options.examples) if options.examples else source
        self.data, self._items = source.origin, source.instructions
        self._pool = [each for each in pool.instructions if each.response and options.shots]
        self._folders = (
            options.images or source.images,
            pool.images or options.images or source.images,
        )
        self._ocr = ocr.engine_name() if options.baseline else None
        self._captioner: Connection | None = None
        self._baseline: baselines.Baseline | None = None

    def settings(self) -> dict[str, Any]:
        options = self._options
        return {
            "benchmark": "contextual",
            "questions_digest": digest([item.model_dump() for item in self._items]),
            "baseline": options.baseline,
            "ocr": self._ocr,
            "captioner": self._captioner and self._captioner.settings,
            "shots": options.shots,
            "examples_digest": digest([e.model_dump() for e in self._pool]) if self._pool else None,
            **asdict(options.generation),
            "prompt": baselines.TEMPLATES.get(options.baseline or "", "{instruction}"),
        }

    async def check(self, connection: Connection) -> None:
        options, held = self._options, connection.exit_stack
        await connection.check_thinking(options.generation.thinking)
        await self._assessment.prepare(self._items, connection.info.model, held)
        if options.captioner:
            self._captioner = await held.enter_async_context(connect(options.captioner))
        elif options.baseline == baselines.CAPTIONED:
            self._captioner = connection
        if self._captioner:
            await self._captioner.check_plain_answers("--captioner")
        self._images = self._gather_images()
        hashed = self._images.found.items() if options.shots else ()
        digests = {url: blake3(path.read_bytes()).hexdigest() for url, path in hashed}
        self._examples = {
            item.image_url: pick_examples(
                item, self._pool, digests, options.shots, options.generation.seed
            )
            for item in self._items
        }

    def _gather_images(self) -> images.Images:
        urls = [item.image_url for item in self._items]
        found, missing = images.gather(urls, self._folders[0], self._options.cache)
        if not found:
            raise TelecineError(
                f"none of the {len(urls)} images can be had ({missing[urls[0]]}): "
                "name a folder of them with --images"
            )
        if missing:
            print(f"{len(missing)} of {len(urls)} images are missing:", file=sys.stderr)
            for url, reason in missing.items():
                print(" ", plain(f"{url}: {reason}"), file=sys.stderr)
        if others := [e.image_url for e in self._pool if e.image_url not in found | missing]:
            found |= images.gather(others, self._folders[1], self._options.cache).found
        return images.Images(found, missing)

    async def groups(self, connection: Connection, folder: RunFolder) -> Sequence[Group]:
        found = self._images.found
        if kind := self._options.baseline:
            examples = [example for each in self._examples.values() for example in each]
            urls = (each.image_url for each in (*self._items, *examples))
            used, captions = {url: found[url] for url in urls if url in found}, None
            boxes = ocr.read_all(used, folder.path / "ocr")
            if self._captioner:
                captions = await baselines.caption_all(self._captioner, used, folder, MAX_TOKENS)
            self._baseline = baselines.Baseline(kind, boxes, captions)
        return [
            Group(
                url := item.image_url,
                0,
                [Item.asking(url, partial(self._query, item))],
                Image(found[url]) if url in found else None,
            )
            for item in self._items
        ]

    def _query(self, item: Instruction) -> Query:
        messages = []
        for example in self._examples[item.image_url]:
            messages += [self._message(example), Message(example.response, "assistant")]
        return self._options.generation.query(item.image_url, [*messages, self._message(item)])

    def _message(self, item: Instruction) -> Message:
        image = self._images.of(item.image_url)
        if self._baseline:
            return Message(self._baseline.prompt(item.image_url, item.instruction))
        return Message([Image(image), item.instruction])

    async def finish(self, folder: RunFolder) -> None:
        found = self._images.found
        items = [
            Saved(**item.model_dump(), image=found.get(item.image_url)) for item in self._items
        ]
        save_items(folder, items)
        await self._assessment.apply(folder)
