"""`telecine serve`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import Decoder, using_server_package
from telecine.query import DEFAULT_SERVER


class Engine(StrEnum):
    auto = "auto"
    vllm = "vllm"
    transformers = "transformers"


class Sampler(StrEnum):
    auto = "auto"
    vllm = "vllm"


class Dtype(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _budget(what: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        min=0, max=10**6, metavar="GB", help=f"Room for {what}."
    )
    return option


def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub name, or a folder.")],
    engine: Annotated[Engine, typer.Option(help="auto is vLLM if installed.")] = Engine.auto,
    sampler: Annotated[
        Sampler, typer.Option(help="vllm turns telecine's sampling kernels off.")
    ] = Sampler.auto,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="For gRPC.")] = DEFAULT_SERVER,
    metrics: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="For Prometheus.")
    ] = "127.0.0.1:9400",
    cache_dir: Annotated[
        Path | None,
        typer.Option(help="For visual tokens and uploads.", show_default="~/.cache/telecine"),
    ] = None,
    media_root: Annotated[
        list[Path] | None,
        typer.Option(exists=True, file_okay=False, help="A folder to read in place. Repeatable."),
    ] = None,
    decoder: Decoder = "auto",
    max_model_len: Annotated[
        int | None,
        typer.Option(min=2, help="Most tokens in prompt and answer.", show_default="the model's"),
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="auto keeps the checkpoint's answers.")] = Dtype.auto,
    speech_model: Annotated[
        str, typer.Option(metavar="MODEL", help="The Whisper for transcripts, loaded on first use.")
    ] = "openai/whisper-large-v3-turbo",
    device_cache_gb: Annotated[float, _budget("visual tokens on the model's device")] = 1,
    host_cache_gb: Annotated[float, _budget("visual tokens in host memory")] = 4,
    disk_cache_gb: Annotated[float, _budget("visual tokens on disk")] = 20,
    upload_gb: Annotated[float, _budget("uploaded files")] = 20,
) -> None:
    """Serve a model over gRPC."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with using_server_package():
        from telecine_server import app
        from telecine_server.settings import Settings

        app.serve(
            Settings(
                model=model,
                speech_model=speech_model,
                engine=engine.value,
                sampler=sampler.value,
                decoder=decoder,
                dtype=dtype.value,
                max_model_len=max_model_len,
                listen=listen,
                metrics=metrics,
                cache_dir=(cache_dir or user_cache / "telecine").absolute(),
                media_roots=media_root or [],
                device_cache_bytes=round(device_cache_gb * 1e9),
                host_cache_bytes=round(host_cache_gb * 1e9),
                disk_cache_bytes=round(disk_cache_gb * 1e9),
                upload_bytes=round(upload_gb * 1e9),
            )
        )
