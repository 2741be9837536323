"""`telecine serve`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from telecine.cli.common import CACHE, DECODING, CacheDir, Decoder, using_server_package
from telecine.options import cache_folder, named_values
from telecine_server.config import GB, ServerConfig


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


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


_MODEL, _VLLM = "Model", "vLLM"
_model_option = partial(typer.Option, rich_help_panel=_MODEL)
_vllm_option = partial(typer.Option, rich_help_panel=_VLLM)
_network_option = partial(typer.Option, rich_help_panel="Network")
_replica_option = partial(typer.Option, rich_help_panel="Replicas")
_decoding_option = partial(typer.Option, rich_help_panel=DECODING)


def _budget(what: str) -> Any:
    return typer.Option(
        min=0, max=10**6, metavar="GB", help=f"Room for {what}.", rich_help_panel=CACHE
    )


def _file(text: str) -> Any:
    return _network_option(exists=True, dir_okay=False, help=text)


def _settings(heading: str, what: str) -> Any:
    return typer.Option(
        metavar="NAME=VALUE", help=f"A setting of {what}. Repeatable.", rich_help_panel=heading
    )


def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub name, or a folder.")],
    engine: Annotated[Engine, _model_option(help="auto is vLLM if installed.")] = Engine.auto,
    engine_timeout: Annotated[
        float, _model_option(min=10, metavar="SECONDS", help="Exit if the engine stalls this long.")
    ] = ServerConfig.engine_timeout,
    dtype: Annotated[
        Dtype, _model_option(help="auto keeps the checkpoint's answers.")
    ] = Dtype.auto,
    max_model_len: Annotated[
        int | None,
        _model_option(min=2, help="Most tokens in prompt and answer.", show_default="what fits"),
    ] = None,
    revision: Annotated[str | None, _model_option(help="A hub branch, tag or commit.")] = None,
    trust_remote_code: Annotated[
        bool, _model_option("--trust-remote-code", help="Run the checkpoint's own Python code.")
    ] = False,
    lora: Annotated[str | None, _model_option(help="A LoRA's hub name or folder.")] = None,
    speech_model: Annotated[
        str,
        _model_option(metavar="MODEL", help="The Whisper for transcripts, loaded on first use."),
    ] = ServerConfig.speech_model,
    video_option: Annotated[
        list[str] | None, _settings(_MODEL, "the model's video processor")
    ] = None,
    image_option: Annotated[
        list[str] | None, _settings(_MODEL, "the model's image processor")
    ] = None,
    sampler: Annotated[
        Sampler, _vllm_option(help="vllm turns telecine's sampling kernels off.")
    ] = Sampler.auto,
    quantization: Annotated[str | None, _vllm_option(help="As in vLLM, such as fp8.")] = None,
    kv_cache_dtype: Annotated[str | None, _vllm_option(help="As in vLLM, such as fp8.")] = None,
    vllm_option: Annotated[list[str] | None, _settings(_VLLM, "vLLM's engine")] = None,
    listen: Annotated[
        str, _network_option(metavar="HOST:PORT", help="For gRPC.")
    ] = ServerConfig.listen,
    metrics: Annotated[
        str, _network_option(metavar="HOST:PORT", help="For Prometheus.")
    ] = ServerConfig.metrics,
    token_file: Annotated[
        Path | None, _file("The bearer token, in place of TELECINE_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, _file("The server's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, _file("Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _file("Admit only certificates from this authority.")
    ] = None,
    drain_seconds: Annotated[
        float, _network_option(min=0, help="For calls to end after SIGTERM.")
    ] = ServerConfig.drain_seconds,
    replicas: Annotated[
        int,
        _replica_option(min=1, max=1024, help="Whole servers, each on its own GPUs. Needs Ray."),
    ] = 1,
    tensor_parallel: Annotated[int, _replica_option(min=1, help="GPUs for each replica.")] = 1,
    ray_address: Annotated[
        str | None,
        _replica_option(
            metavar="HOST:PORT", help="A Ray cluster, or auto.", show_default="this host"
        ),
    ] = None,
    replica_port: Annotated[
        int | None,
        _replica_option(
            min=1, max=63_000, help="The first of two for each.", show_default="any free"
        ),
    ] = None,
    decoder: Decoder = "auto",
    decode_timeout: Annotated[
        float,
        _decoding_option(min=2, metavar="SECONDS", help="Kill a decoder that stalls this long."),
    ] = ServerConfig.decode_timeout,
    media_root: Annotated[
        list[Path] | None,
        _decoding_option(
            exists=True, file_okay=False, help="A folder to read in place. Repeatable."
        ),
    ] = None,
    cache_dir: CacheDir = None,
    device_cache_gb: Annotated[
        float, _budget("visual tokens on the model's device")
    ] = ServerConfig.device_cache_bytes // GB,
    host_cache_gb: Annotated[float, _budget("visual tokens in host memory")] = round(
        ServerConfig.host_cache_bytes / GB, 1
    ),
    disk_cache_gb: Annotated[
        float, _budget("visual tokens on disk")
    ] = ServerConfig.disk_cache_bytes // GB,
    upload_gb: Annotated[float, _budget("uploaded files")] = ServerConfig.upload_bytes // GB,
    log_level: Annotated[
        LogLevel,
        typer.Option(case_sensitive=False, help="debug adds every call, and errors in full."),
    ] = LogLevel.info,
) -> None:
    """Serve a model over gRPC.

    Examples:
      telecine serve HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      telecine serve Qwen/Qwen3-VL-8B-Instruct --replicas 4 --tensor-parallel 2
    """
    named = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
    vllm_options: dict[str, Any] = {name: value for name, value in named.items() if value}
    if tensor_parallel > 1:
        vllm_options["tensor_parallel_size"] = tensor_parallel
    for name, value in named_values("--vllm-option", vllm_option).items():
        vllm_options[name.lstrip("-").replace("-", "_")] = value
    with using_server_package():
        from telecine_server import app

        config = ServerConfig(
            model=model,
            speech_model=speech_model,
            engine=engine.value,
            sampler=sampler.value,
            decoder=decoder,
            dtype=dtype.value,
            revision=revision,
            lora=lora,
            vllm_options=vllm_options,
            video_options=named_values("--video-option", video_option),
            image_options=named_values("--image-option", image_option),
            max_model_len=max_model_len,
            listen=listen,
            metrics=metrics,
            token_file=token_file,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            drain_seconds=drain_seconds,
            decode_timeout=decode_timeout,
            engine_timeout=engine_timeout,
            log_level=log_level.value,
            trust_remote_code=trust_remote_code,
            cache_dir=cache_folder(cache_dir),
            media_roots=media_root or [],
            device_cache_bytes=round(device_cache_gb * GB),
            host_cache_bytes=round(host_cache_gb * GB),
            disk_cache_bytes=round(disk_cache_gb * GB),
            upload_bytes=round(upload_gb * GB),
        )
        if replicas > 1 or ray_address:
            from telecine_server.replicas import supervisor

            supervisor.serve(config, supervisor.ReplicaConfig(replicas, ray_address, replica_port))
        else:
            app.serve(config)
