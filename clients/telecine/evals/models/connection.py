"""Connects to a model wherever it is served, and runs questions on it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from telecine.answer import ServerInfo
from telecine.async_client import AsyncClient
from telecine.errors import TelecineError
from telecine.evals import runner
from telecine.evals.models.model import Model, Target, is_url
from telecine.evals.run_folder import RunFolder, open_run


@dataclass(frozen=True)
class Connection:
    target: Target
    models: Sequence[Model]
    info: ServerInfo
    held: AsyncExitStack  # For whatever else should stay open as long as this does.

    @property
    def is_endpoint(self) -> bool:
        return is_url(self.models[0].address)

    @property
    def settings(self) -> dict[str, Any]:
        """All about the model that decides its answers."""
        return {
            "model_digest": self.info.model_digest,
            "dtype": self.info.dtype,
            "vision_dtype": self.info.vision_dtype,
            "server_options": self.info.options,
        }

    def open_run(
        self, path: Path, settings: dict[str, Any], **context: Any
    ) -> AbstractContextManager[RunFolder]:
        return open_run(path, settings | self.settings, {"server": asdict(self.info), **context})

    async def run(self, groups: Sequence[runner.Group], folder: RunFolder, label: str) -> None:
        await runner.run(self.models, groups, folder, self.target.at_once, label)


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Connection]:
    if not all(map(is_url, target.addresses)) and (
        target.model or target.key_env or target.requests_per_minute or target.extra_body
    ):
        raise TelecineError(
            "a model's name, key, rate limit and extra body are for OpenAI-compatible URLs, "
            f"such as http://HOST:PORT/v1, and {target.addresses[0]} is not one"
        )
    async with AsyncExitStack() as stack:
        models: list[Model] = []
        for address in target.addresses:
            if is_url(address):
                from telecine.evals.models.endpoint import open_endpoint

                models.append(await stack.enter_async_context(open_endpoint(address, target)))
            else:
                client = AsyncClient(address, reconnect_seconds=target.reconnect_seconds)
                models.append(await stack.enter_async_context(client))
        yield Connection(target, models, await _common_info(models), stack)


async def _common_info(models: Sequence[Model]) -> ServerInfo:
    first, *others = [await model.info() for model in models]
    for model, other in zip(models[1:], others, strict=True):
        name = first.difference(other)
        if name or first.max_model_len != other.max_model_len:
            name = name or "max_model_len"
            raise TelecineError(f"{model.address} and {models[0].address} differ in {name}")
    return first
