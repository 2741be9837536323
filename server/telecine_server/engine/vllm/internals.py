"""Every part of vLLM that telecine uses beyond its public API, and the start-up checks of each.

Python lets us assign an attribute that vLLM no longer reads, or override a method that it no longer
calls, and nothing fails. So each name here is checked before it is used, and a missing one raises
`MissingInternal`. That stops the server where visual tokens need the name, and leaves the sampling
kernels out where only they need it.

vLLM is imported inside the functions, so that a moved module is reported in the same way.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from telecine_server.errors import CannotStart

log = logging.getLogger(__name__)

_MODEL_LOADER = "vllm.model_executor.model_loader.utils"
_WORKER_BASE = "vllm.v1.worker.worker_base"
_INPUT_BATCH = "vllm.v1.worker.gpu.input_batch"

_DEEPSTACK_ATTRIBUTES = (
    "use_deepstack",
    "deepstack_num_level",
    "multiscale_dim",
    "deepstack_input_embeds",
    "deepstack_input_embeds_num_tokens",
)
_RUNNER_ATTRIBUTES = (
    "sample",
    "get_model",
    "speculator",
    "vocab_size",
    "max_num_reqs",
    "req_states.prefill_len.gpu",
    "sampler.add_request",
    "sampler.sampling_states.seeds.np",
    "sampler.sampling_states.any_explicit_seed",
    "sampler.logprob_token_ids_state.token_ids.gpu",
    "sampler.logprob_token_ids_state.num_token_ids.gpu",
    "sampler.logprob_token_ids_state.max_num_token_ids",
)
# InputBatch's fields with an entry for each row, on the device and on the host, and then the rest.
_BATCH_DEVICE_ROWS = (
    "idx_mapping",
    "expanded_idx_mapping",
    "expanded_local_pos",
    "logits_indices",
    "seq_lens",
)
_BATCH_HOST_ROWS = "idx_mapping_np", "seq_lens_cpu_upper_bound"
_BATCH_OTHERS = "num_reqs", "positions", "cu_num_logits", "cu_num_logits_np"


class MissingInternal(CannotStart):
    """The installed vLLM lacks something that telecine relies on."""

    def __init__(self, name: str) -> None:
        version = getattr(import_module("vllm"), "__version__", "of unknown version")
        super().__init__(
            f"vLLM {version} has no {name}: install the version in telecine's vllm extra"
        )


# The checks.


@contextmanager
def checked_imports() -> Iterator[None]:
    """Turns a failure to import one of vLLM's names within the block into `MissingInternal`."""
    try:
        yield
    except ImportError as error:
        module = error.name or ""
        if not module.startswith("vllm."):
            raise
        name = error.name_from
        raise MissingInternal(f"{module}.{name}" if name else module) from error


def _require(owner: Any, label: str, path: str) -> Any:
    """Returns the attribute at a dotted path from `owner`, which an error calls `label`."""
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        raise MissingInternal(f"{label}.{path}") from None


def _load(module: str, path: str) -> Any:
    with checked_imports():
        return _require(import_module(module), module, path)


def _assign(owner: Any, label: str, path: str, value: Any) -> None:
    """Sets an attribute that must already exist."""
    _require(owner, label, path)
    parent, _, name = path.rpartition(".")
    setattr(attrgetter(parent)(owner) if parent else owner, name, value)


def _require_used(cls: type, *names: str) -> None:
    """Checks that the code of the class's methods mentions each name.

    This is the check for an attribute that exists only once we set it, and for a method that
    matters only if vLLM still calls it.
    """
    used: set[str] = set()
    for base in cls.__mro__:
        for member in vars(base).values():
            if inspect.isfunction(member):
                used |= _names_in(inspect.unwrap(member))
    for name in names:
        if name not in used:
            raise MissingInternal(f"use of {name} in {cls.__name__}")


def _names_in(function: Any) -> set[str]:
    code = getattr(function, "__code__", None)
    if code is None:
        return set()
    # A name that is read with getattr is a string constant.
    return {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}


def _require_parameters(function: Any, label: str, names: str, *, exact: bool = False) -> None:
    """Checks that a function's or a class's parameters start with `names`, in that order.

    Any others must have defaults. There may be none if `exact`, which suits a function that we
    replace, since vLLM could pass them to ours.
    """
    expected = names.split()
    parameters = list(inspect.signature(function).parameters.values())
    leading, others = parameters[: len(expected)], parameters[len(expected) :]
    has_unwanted = any(exact or other.default is other.empty for other in others)
    if [parameter.name for parameter in leading] != expected or has_unwanted:
        raise MissingInternal(f"{label}({', '.join(expected)})")


# The engine's configuration, in the server's process.


def set_prefix_match_unit(config: Any, tokens: int) -> None:
    """Sets the step in which a prompt may match the prefix cache, which is otherwise a block."""
    _assign(config, "VllmConfig", "cache_config.prefix_match_unit", tokens)


def set_encoder_budget(config: Any, tokens: int) -> None:
    """Sets the size of the largest multimodal item, for which vLLM has no engine argument."""
    _assign(config, "VllmConfig", "scheduler_config.encoder_cache_size", tokens)
    _assign(config, "VllmConfig", "scheduler_config.max_num_encoder_input_tokens", tokens)


def kv_cache_tokens(config: Any) -> int | None:
    """Returns how many tokens the KV cache holds. vLLM fills this in as the engine starts."""
    tokens: int | None = _require(config, "VllmConfig", "cache_config.kv_cache_size_tokens")
    return tokens


def uses_v2_model_runner(config: Any) -> bool:
    """Says whether vLLM runs its V2 model runner. From 0.36 it has no other, and no such field."""
    return bool(getattr(config, "use_v2_model_runner", True))


# The model class, which takes the visual tokens.


def check_model_class(config: Any) -> None:
    """Checks all that the worker and the subclass in model.py rely on to take visual tokens.

    The server's process calls this, where a failure is one line and not a worker's traceback. That
    process imports the class anyway, for its processor.
    """
    for method in "init_device", "load_model":
        _load(_WORKER_BASE, f"WorkerBase.{method}")
    _load(_MODEL_LOADER, "_MODEL_ARCH_BY_HASH.clear")
    _load("vllm", "ModelRegistry.register_model")
    model_class, _ = _load(_MODEL_LOADER, "get_model_architecture")(config.model_config)
    for method in "embed_multimodal", "embed_input_ids":
        _require(model_class, model_class.__name__, method)
    if _deepstack_levels(config):
        _require_used(model_class, *_DEEPSTACK_ATTRIBUTES)


def replace_model_class(config: Any, subclass_of: Callable[[type], type]) -> None:
    """Registers a subclass of the checkpoint's model class under the same architecture name.

    Keeping the name keeps vLLM's handling of that architecture's config. Registering the class
    itself, and not a path to it, spares the subprocess in which vLLM inspects a lazy entry.
    """
    model_class, architecture = _load(_MODEL_LOADER, "get_model_architecture")(config.model_config)
    _load("vllm", "ModelRegistry.register_model")(architecture, subclass_of(model_class))
    # vLLM remembers the class that it resolved before.
    _load(_MODEL_LOADER, "_MODEL_ARCH_BY_HASH").clear()


def enable_deepstack(model: Any, config: Any) -> None:
    """Turns deepstack back on, which Qwen3-VL turns off when vLLM's own tower is not loaded.

    Call it while the model is built, when torch's default device and dtype are the model's.
    """
    levels = _deepstack_levels(config)
    if not levels:
        return
    width = config.model_config.hf_config.vision_config.out_hidden_size
    rows = config.scheduler_config.max_num_batched_tokens
    model.use_deepstack = True
    model.deepstack_num_level = levels
    model.multiscale_dim = levels * width
    model.deepstack_input_embeds = [torch.zeros(rows, width) for _ in range(levels)]
    model.deepstack_input_embeds_num_tokens = 0


def _deepstack_levels(config: Any) -> int:
    vision = config.model_config.hf_config.vision_config
    return len(getattr(vision, "deepstack_visual_indexes", None) or ())


# The sampler.


def warn_kernels_left_out(reason: object) -> None:
    log.warning("telecine's sampling kernels are left out, and vLLM's used: %s", reason)


def can_install_sampler() -> bool:
    """Says whether vLLM has the worker method that installs the kernels, and warns if not."""
    try:
        _load(_WORKER_BASE, "WorkerBase.compile_or_warm_up_model")
    except MissingInternal as error:
        warn_kernels_left_out(error)
        return False
    return True


def disable_triton_top_k_top_p() -> None:
    """Has vLLM's sampler use PyTorch for top-k and top-p. Its kernel fails in the interpreter."""
    module = "vllm.v1.sample.ops.topk_topp_sampler"
    try:
        with checked_imports():
            _assign(import_module(module), module, "HAS_TRITON", False)
    except MissingInternal as error:
        log.warning("vLLM's own top-k and top-p may fail on a CPU: %s", error)


def lm_head_weight(model: Any) -> torch.Tensor:
    """Returns the LM head's weight, with any padding rows. Raises ValueError if it is quantised."""
    layers = {name.rpartition(".")[2]: module for name, module in model.named_modules()}
    layer = layers.get("lm_head") or layers.get("embed_tokens")  # A tied head may have no layer.
    if layer is None:
        raise MissingInternal(f"lm_head in {type(model).__name__}")
    unquantised = _load(
        "vllm.model_executor.layers.vocab_parallel_embedding", "UnquantizedEmbeddingMethod"
    )
    if not isinstance(_require(layer, "lm_head", "quant_method"), unquantised):
        raise ValueError("the LM head is quantised")
    weight: torch.Tensor = _require(layer, "lm_head", "weight.data")
    return weight


class ModelRunner:
    """A checked view of vLLM's V2 model runner and its sampler, for telecine's sampler.

    A "slot" is a request's index in vLLM's tables. A `batch` is vLLM's InputBatch, whose
    `idx_mapping` gives each row's slot.
    """

    def __init__(self, runner: Any, table_width: int) -> None:
        """`table_width` is how many `logprob_token_ids` of one request vLLM's table must hold."""
        for path in _RUNNER_ATTRIBUTES:
            _require(runner, "GPUModelRunner", path)
        _require_used(type(runner), "sample", "add_request")
        _require_parameters(
            runner.sample,
            "GPUModelRunner.sample",
            "hidden_states input_batch grammar_output",
            exact=True,
        )
        _require_parameters(
            runner.sampler.add_request, "Sampler.add_request", "req_idx sampling_params", exact=True
        )
        _require_parameters(runner.sampler, "Sampler.__call__", "logits input_batch")
        _check_token_table(runner.sampler.logprob_token_ids_state, table_width)
        _check_input_batch()
        self._count_sampled = _load_callable(
            _INPUT_BATCH,
            "get_num_sampled_and_rejected",
            "num_sampled seq_lens cu_num_logits idx_mapping prefill_len",
        )
        self._logprobs_tensors = _load_callable(
            "vllm.v1.outputs", "LogprobsTensors", "logprob_token_ids logprobs selected_token_ranks"
        )
        self._sampler_output = _load_callable(
            "vllm.v1.worker.gpu.sample.output",
            "SamplerOutput",
            "sampled_token_ids logprobs_tensors num_nans num_sampled num_rejected",
        )
        self._runner = runner
        self._sampler = runner.sampler
        self.model = runner.get_model()
        _require(self.model, type(self.model).__name__, "compute_logits")
        self.vocab_size: int = runner.vocab_size
        self.slots: int = runner.max_num_reqs
        self.vllm_sample = runner.sample  # vLLM's own, also after `patch`.

    def unsupported_feature(self) -> str | None:
        """Says what in vLLM's own `sample` the kernels would skip, if anything."""
        if self._runner.speculator is not None:
            return "speculative decoding has a sampler of its own"
        if getattr(self._runner, "masked_token_ids", None) is not None:  # From 0.36.
            return "they do not apply masked_token_ids"
        return None

    def patch(self, sample: Callable[..., Any], on_add_request: Callable[[int, Any], None]) -> None:
        """Replaces the runner's `sample`, and reports each new request's slot and parameters.

        This patches instances because vLLM has no public hook before the LM head.
        """
        vllm_add_request = self._sampler.add_request

        def add_request(req_idx: int, sampling_params: Any) -> None:
            vllm_add_request(req_idx, sampling_params)
            on_add_request(req_idx, sampling_params)

        self._sampler.add_request = add_request
        self._runner.sample = sample

    def seed(self, slot: int) -> int:
        """Returns the request's own seed, or the random one that vLLM gave it."""
        return int(self._sampler.sampling_states.seeds.np[slot])

    def any_explicit_seed(self, slots: NDArray[np.int32]) -> bool:
        return bool(self._sampler.sampling_states.any_explicit_seed(slots))

    def logprob_token_ids(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each slot's `logprob_token_ids` and their number. Ask again at every step."""
        state = self._sampler.logprob_token_ids_state
        return state.token_ids.gpu, state.num_token_ids.gpu

    def max_logprob_token_ids(self, slots: NDArray[np.int32]) -> int:
        return int(self._sampler.logprob_token_ids_state.max_num_token_ids(slots))

    def sample_rows(
        self,
        logits: torch.Tensor,
        batch: Any,
        host_rows: NDArray[np.intp],
        device_rows: torch.Tensor | slice,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Runs vLLM's sampler on some rows. Returns token ids, log-probabilities and ranks."""
        count = len(host_rows)
        subset = replace(
            batch,
            **{name: getattr(batch, name)[device_rows] for name in _BATCH_DEVICE_ROWS},
            **{name: getattr(batch, name)[host_rows] for name in _BATCH_HOST_ROWS},
            # Each row has one logit, so these are 0, 1, 2 and so on.
            cu_num_logits=batch.cu_num_logits[: count + 1],
            cu_num_logits_np=batch.cu_num_logits_np[: count + 1],
            num_reqs=count,
        )
        # These are never None, because the engine asks for log-probabilities in every request.
        token_ids, logprobs, ranks, *_ = self._sampler(logits[device_rows], subset).logprobs_tensors
        return token_ids, logprobs, ranks

    def output(
        self, batch: Any, token_ids: torch.Tensor, logprobs: torch.Tensor, ranks: torch.Tensor
    ) -> tuple[Any, Any, Any]:
        """Builds what vLLM's `sample` returns. Column 0 holds each row's sampled token."""
        # A row that is part-way through its prefill gives no token.
        num_sampled, num_rejected = self._count_sampled(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self._runner.req_states.prefill_len.gpu,
        )
        output = self._sampler_output(
            sampled_token_ids=token_ids[:, :1].contiguous(),
            logprobs_tensors=self._logprobs_tensors(token_ids, logprobs, ranks),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
        )
        return output, num_sampled, num_rejected


def _load_callable(module: str, name: str, parameters: str) -> Any:
    function = _load(module, name)
    _require_parameters(function, name, parameters)
    return function


def _check_token_table(state: Any, width: int) -> None:
    table = state.token_ids.gpu
    if table.ndim != 2 or table.shape[1] < width or table.stride(1) != 1:
        raise MissingInternal(f"logprob_token_ids table with rows of {width} tokens or more")


def _check_input_batch() -> None:
    present = {field.name for field in fields(_load(_INPUT_BATCH, "InputBatch"))}
    for name in *_BATCH_DEVICE_ROWS, *_BATCH_HOST_ROWS, *_BATCH_OTHERS:
        if name not in present:
            raise MissingInternal(f"InputBatch.{name}")
