"""ConTextual's items as queries: with the image or a baseline's text, and any examples."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from blake3 import blake3

from telecine.errors import TelecineError
from telecine.evals.backends.connection import Connection, connect
from telecine.evals.files import File, digest
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Inputs, Item
from telecine.evals.hashes import InputHasher
from telecine.evals.options import EndpointOptions, ModelOptions
from telecine.evals.report.terminal import plain
from telecine.evals.scoring import Scorecard
from telecine.evals.store import Run, RunFolder
from telecine.evals.task import Benchmark
from telecine.evals.tasks.contextual import baselines, images, ocr
from telecine.evals.tasks.contextual.assessment import Assessment
from telecine.evals.tasks.contextual.dataset import Instruction, Saved, read_source, save_items
from telecine.evals.tasks.contextual.examples import pick_examples
from telecine.evals.tasks.contextual.options import AssessmentOptions, ItemRunOptions
from telecine.evals.tasks.contextual.scoring import score_answers
from telecine.evals.tasks.contextual.stale import discard_stale
from telecine.options import Flag, Flags, cache_folder, record
from telecine.types import Image, Message, Query

MAX_TOKENS = 300


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """What the model is given with each instruction."""

    images: Annotated[
        Path | None,
        Flag(
            "The folder of images.",
            exists=True,
            file_okay=False,
            metavar="DIR",
            show_default="DATA/images",
            record=False,
        ),
    ] = None
    baseline: Annotated[
        Literal["ocr", "layout-ocr", "layout-ocr-caption"] | None,
        Flag("Give text in place of the image."),
    ] = None
    # A run records the captioner's model and the examples' digest, and not where they are.
    captioner: Annotated[
        str | None,
        Flag("Writes captions.", metavar="ADDRESS", show_default="the server", record=False),
    ] = None
    captioner_endpoint: Annotated[
        EndpointOptions,
        Flags(prefix="captioner-", omit=["requests_per_minute", "extra_body"], record=False),
    ] = field(default_factory=EndpointOptions)
    shots: Annotated[int, Flag("Worked examples before each item.", min=0)] = 0
    examples: Annotated[
        Path | None,
        Flag("Where the examples come from.", metavar="DATA", show_default="DATA", record=False),
    ] = None

    def __post_init__(self) -> None:
        if self.captioner and self.baseline != baselines.CAPTIONED:
            raise TelecineError(f"--captioner needs --baseline {baselines.CAPTIONED}")
        if self.examples and not self.shots:
            raise TelecineError("--examples needs --shots")


@dataclass(frozen=True, kw_only=True)
class Options:
    """All the options of `telecine eval contextual`."""

    model: Annotated[ModelOptions, Flags("Model", record=False)] = field(
        default_factory=ModelOptions
    )
    inputs: Annotated[InputOptions, Flags("Images, baselines and examples")] = field(
        default_factory=InputOptions
    )
    assessment: Annotated[AssessmentOptions, Flags(record=False)] = field(
        default_factory=AssessmentOptions
    )
    generation: Annotated[Generation, Flags("Generation")] = field(default_factory=Generation)
    run: Annotated[ItemRunOptions, Flags("Run", record=False)] = field(
        default_factory=ItemRunOptions
    )


class ConTextual(Benchmark):
    """ConTextual: instructions about text-rich images, whose answers a judge accepts or not."""

    name = "contextual"
    title = "ConTextual"
    options_type = Options
    outputs = ("responses.json", "judgments.json")
    data_help = "A hub name, a table, or the table's folder."
    examples = (
        "ucla-contextual/contextual_val --out runs/val --judge 127.0.0.1:50052",
        "contextual_test.csv --out runs/ocr --baseline layout-ocr",
    )

    def __init__(self, data: Path, options: Options) -> None:
        generation = options.generation.with_default_length(MAX_TOKENS)
        self._options = replace(options, generation=generation)
        self._assessment = Assessment(options.assessment, options.run)
        self.target = options.run.target(options.model.servers, options.model.endpoint)
        inputs = options.inputs
        source = read_source(data)
        pool = read_source(inputs.examples) if inputs.examples else source
        self.origin, self._items = source.origin, source.instructions
        self._pool = [each for each in pool.instructions if each.response and inputs.shots]
        self._image_folder = inputs.images or source.images
        self._example_folder = pool.images or self._image_folder
        self._ocr = ocr.engine_name() if inputs.baseline else None
        self._captioner: Connection | None = None
        self._baseline: baselines.Baseline | None = None

    def settings(self) -> dict[str, Any]:
        pool = [example.model_dump() for example in self._pool]
        return {
            **record(self._options),
            "questions_digest": digest([item.model_dump() for item in self._items]),
            "ocr": self._ocr,
            "captioner": self._captioner.settings if self._captioner else None,
            "examples_digest": digest(pool) if pool else None,
            "prompt": baselines.TEMPLATES.get(self._options.inputs.baseline or "", "{instruction}"),
        }

    async def check(self, connection: Connection) -> None:
        options, inputs, exit_stack = self._options, self._options.inputs, connection.exit_stack
        await connection.check_thinking(options.generation.thinking)
        await self._assessment.prepare(self._items, connection.info.model, exit_stack)
        if inputs.captioner:
            target = options.run.target([inputs.captioner], inputs.captioner_endpoint, "captioner-")
            self._captioner = await exit_stack.enter_async_context(connect(target))
        elif inputs.baseline == baselines.CAPTIONED:
            self._captioner = connection
        if self._captioner:
            await self._captioner.check_plain_answers("--captioner")
        self._images = self._gather_images()
        hashed = self._images.found.items() if inputs.shots else ()
        digests = {url: blake3(path.read_bytes()).hexdigest() for url, path in hashed}
        self._shots = {
            item.image_url: pick_examples(
                item, self._pool, digests, inputs.shots, options.generation.seed
            )
            for item in self._items
        }

    def _gather_images(self) -> images.Images:
        urls = [item.image_url for item in self._items]
        found, missing = images.gather(urls, self._image_folder, cache_folder())
        if not found:
            raise TelecineError(
                f"none of the {len(urls)} images can be had ({missing[urls[0]]}): "
                "name a folder of them with --images"
            )
        if missing:
            print(f"{len(missing)} of {len(urls)} images are missing:", file=sys.stderr)
            for url, reason in missing.items():
                print(" ", plain(f"{url}: {reason}"), file=sys.stderr)
        known = set(urls)
        others = [each.image_url for each in self._pool if each.image_url not in known]
        if others:
            found |= images.gather(others, self._example_folder, cache_folder()).found
        return images.Images(found, missing)

    async def groups(self, connection: Connection, folder: RunFolder) -> Sequence[Group]:
        found = self._images.found
        if kind := self._options.inputs.baseline:
            examples = [example for each in self._shots.values() for example in each]
            urls = (each.image_url for each in (*self._items, *examples))
            used, captions = {url: found[url] for url in urls if url in found}, None
            boxes = await ocr.read_all(used, folder, InputHasher(folder, connection.router))
            if self._captioner:
                captions = await baselines.caption_all(self._captioner, used, folder, MAX_TOKENS)
            self._baseline = baselines.Baseline(kind, boxes, captions)
        groups = []
        for item in self._items:
            url = item.image_url
            image = Image(found[url]) if url in found else None
            asking = Item.asking(url, partial(self._query, item), self._inputs(item))
            groups.append(Group(url, 0, [asking], image))
        return groups

    def _inputs(self, item: Instruction) -> Inputs:
        url, found = item.image_url, self._images.found
        examples: list[str | File] = []
        for example in self._shots[url]:
            examples += [found[example.image_url], example.instruction, example.response]
        return {
            "instruction": [item.instruction, *self._options.generation.seeded_by(url)],
            "image": [found[url]] if url in found else None,
            "examples": examples,
        }

    def _query(self, item: Instruction) -> Query:
        messages = []
        for example in self._shots[item.image_url]:
            messages += [self._message(example), Message(example.response, "assistant")]
        return self._options.generation.query(item.image_url, [*messages, self._message(item)])

    def _message(self, item: Instruction) -> Message:
        image = self._images.of(item.image_url)
        if self._baseline:
            return Message(self._baseline.prompt(item.image_url, item.instruction))
        return Message([Image(image), item.instruction])

    def _to_save(self) -> list[Saved]:
        found = self._images.found
        return [Saved(**item.model_dump(), image=found.get(item.image_url)) for item in self._items]

    def discard_stale(self, folder: RunFolder) -> None:
        discard_stale(folder, self._to_save())

    async def finish(self, folder: RunFolder) -> None:
        save_items(folder, self._to_save())
        await self._assessment.apply(folder)

    @classmethod
    def score(cls, run: Run) -> Scorecard:
        return score_answers(run)
