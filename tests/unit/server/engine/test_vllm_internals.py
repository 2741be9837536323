"""What happens when vLLM loses a name that telecine relies on.

Importing vLLM takes too long for a unit test, so a stand-in with the same names is changed here.
The servers in tests/integration show that the real one passes every check.
"""

import logging
import sys
from dataclasses import fields, make_dataclass
from operator import attrgetter
from types import ModuleType
from types import SimpleNamespace as Namespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from telecine_server.engine.vllm import internals
from telecine_server.engine.vllm.model import SharedTokensMixin, with_shared_tokens
from telecine_server.engine.vllm.sampler import install_sampler
from telecine_server.engine.vllm.shared_tokens import HANDLE_FIELD, MemoryFile, SharedTokens
from telecine_server.engine.vllm.worker_protocol import KERNELS, wants_kernels
from telecine_server.errors import CannotStart

# The interpreter's NumPy warns of the infinities that the kernels compute on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, SLOTS = 200, 4
LOADER = "vllm.model_executor.model_loader.utils"
INPUT_BATCH = "vllm.v1.worker.gpu.input_batch"
WORKER_BASE = "vllm.v1.worker.worker_base"
TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_sampler"
BATCH_FIELDS = [
    "num_reqs",
    "idx_mapping",
    "idx_mapping_np",
    "expanded_idx_mapping",
    "expanded_local_pos",
    "seq_lens",
    "seq_lens_cpu_upper_bound",
    "positions",
    "logits_indices",
    "cu_num_logits",
    "cu_num_logits_np",
]


class Unquantized:
    pass


class LogprobsTensors(NamedTuple):
    logprob_token_ids: torch.Tensor
    logprobs: torch.Tensor
    selected_token_ranks: torch.Tensor


def count_sampled(num_sampled, seq_lens, cu_num_logits, idx_mapping, prefill_len):
    return num_sampled, torch.zeros_like(num_sampled)


@pytest.fixture
def model_class():
    class Qwen(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.lm_head = torch.nn.Linear(16, VOCABULARY, bias=False, device=DEVICE)
            self.lm_head.quant_method = Unquantized()
            self.requires_grad_(False)

        def embed_multimodal(self, **fields):
            raise AssertionError("vLLM's tower is not loaded")

        def embed_input_ids(self, input_ids, multimodal_embeddings=None, *, is_multimodal=None):
            return multimodal_embeddings

        def compute_logits(self, hidden):
            return self.lm_head(hidden)

        def deepstack(self):
            sizes = self.deepstack_num_level, self.multiscale_dim
            buffers = [tuple(buffer.shape) for buffer in self.deepstack_input_embeds]
            return self.use_deepstack, *sizes, buffers, self.deepstack_input_embeds_num_tokens

    return Qwen


@pytest.fixture(autouse=True)
def vllm(monkeypatch, model_class):
    """Puts the stand-in's modules in place of vLLM's."""
    registry, resolved = {"Qwen": model_class}, {}

    def get_model_architecture(model_config):
        return resolved.setdefault("key", (registry["Qwen"], "Qwen"))

    outputs = "sampled_token_ids", "logprobs_tensors", "num_nans", "num_sampled", "num_rejected"
    worker = Namespace(init_device=None, load_model=None, compile_or_warm_up_model=None)
    contents = {
        "vllm": {
            "__version__": "9.9.9",
            "ModelRegistry": Namespace(register_model=registry.__setitem__),
        },
        LOADER: {"get_model_architecture": get_model_architecture, "_MODEL_ARCH_BY_HASH": resolved},
        "vllm.model_executor.layers.vocab_parallel_embedding": {
            "UnquantizedEmbeddingMethod": Unquantized
        },
        INPUT_BATCH: {
            "InputBatch": make_dataclass("InputBatch", BATCH_FIELDS),
            "get_num_sampled_and_rejected": count_sampled,
        },
        "vllm.v1.outputs": {"LogprobsTensors": LogprobsTensors},
        "vllm.v1.worker.gpu.sample.output": {"SamplerOutput": make_dataclass("Output", outputs)},
        WORKER_BASE: {"WorkerBase": worker},
        TOP_K_TOP_P: {"HAS_TRITON": True},
    }
    for name, members in contents.items():
        module = ModuleType(name)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    return {name: sys.modules[name] for name in contents}


@pytest.fixture(autouse=True)
def log_reaches_pytest(monkeypatch):
    monkeypatch.setattr(logging.getLogger("telecine_server"), "propagate", True)


@pytest.fixture
def config():
    vision = Namespace(deepstack_visual_indexes=[1, 2], out_hidden_size=16)
    return Namespace(
        model_config=Namespace(hf_config=Namespace(vision_config=vision), dtype=torch.float16),
        cache_config=Namespace(prefix_match_unit=None, kv_cache_size_tokens=None),
        scheduler_config=Namespace(
            encoder_cache_size=8, max_num_encoder_input_tokens=8, max_num_batched_tokens=8
        ),
        additional_config={KERNELS: True},
    )


def token_table(width):
    return torch.zeros(SLOTS, width, dtype=torch.int32, device=DEVICE)


@pytest.fixture
def runner(model_class, config):
    model = model_class(vllm_config=config)
    counts = torch.zeros(SLOTS, dtype=torch.int32, device=DEVICE)

    class Sampler:
        def __init__(self):
            self.sampling_states = Namespace(
                seeds=Namespace(np=np.zeros(SLOTS, int)), any_explicit_seed=lambda slots: False
            )
            self.logprob_token_ids_state = Namespace(
                token_ids=Namespace(gpu=token_table(128)),
                num_token_ids=Namespace(gpu=counts),
                max_num_token_ids=lambda slots: counts[slots].max(),
            )

        def add_request(self, req_idx, sampling_params):
            ids = sampling_params.logprob_token_ids
            self.logprob_token_ids_state.token_ids.gpu[req_idx, : len(ids)] = torch.tensor(ids)
            counts[req_idx] = len(ids)

        def __call__(self, logits, input_batch):
            raise AssertionError("no step here mixes the samplers")

    class Runner:
        def __init__(self):
            self.sampler, self.speculator = Sampler(), None
            self.vocab_size, self.max_num_reqs = VOCABULARY, SLOTS
            self.req_states = Namespace(prefill_len=Namespace(gpu=counts))

        def get_model(self):
            return model

        def sample(self, hidden_states, input_batch, grammar_output):
            return "vLLM's own"

        def step(self, slot, params, hidden):
            self.sampler.add_request(slot, params)
            values = dict.fromkeys(BATCH_FIELDS, torch.tensor([0], device=DEVICE))
            values["idx_mapping"] = torch.tensor([slot], device=DEVICE)
            values |= {"idx_mapping_np": np.array([slot]), "num_reqs": 1}
            return self.sample(hidden, Namespace(**values), None)

    return Runner()


def rename(root, path):
    """Gives the attribute at a dotted path another name, as a new release might."""
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(root) if parent else root
    if name not in vars(owner):
        owner = type(owner)
    setattr(owner, f"renamed_{name}", vars(owner)[name])
    delattr(owner, name)


def rename_in_code(method, name):
    names = tuple(f"renamed_{each}" if each == name else each for each in method.__code__.co_names)
    method.__code__ = method.__code__.replace(co_names=names)


def start_visual_tokens(config):
    internals.set_prefix_match_unit(config, 16)
    internals.set_encoder_budget(config, 100)
    internals.kv_cache_tokens(config)
    internals.check_model_class(config)


def assert_refuses_start_up(config, name):
    with pytest.raises(CannotStart) as raised:
        start_visual_tokens(config)
    (line,) = str(raised.value).splitlines()
    assert line.startswith("vLLM 9.9.9 has no ")
    assert name in line


def assert_kernels_left_out(runner, caplog, cause):
    install_sampler(runner)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "kernels are left out" in record.message
    assert cause in record.message
    assert "sample" not in vars(runner)
    assert "add_request" not in vars(getattr(runner, "sampler", runner))


def test_the_config_is_set_when_nothing_is_missing(config):
    start_visual_tokens(config)
    assert config.cache_config.prefix_match_unit == 16
    assert config.scheduler_config.encoder_cache_size == 100
    assert config.scheduler_config.max_num_encoder_input_tokens == 100


@pytest.mark.parametrize(
    "path",
    [
        "cache_config.prefix_match_unit",
        "cache_config.kv_cache_size_tokens",
        "scheduler_config.encoder_cache_size",
        "scheduler_config.max_num_encoder_input_tokens",
    ],
)
def test_a_renamed_config_field_refuses_start_up(config, path):
    rename(config, path)
    assert_refuses_start_up(config, path)


@pytest.mark.parametrize(
    ("module", "path"),
    [
        (LOADER, "get_model_architecture"),
        (LOADER, "_MODEL_ARCH_BY_HASH"),
        ("vllm", "ModelRegistry.register_model"),
        (WORKER_BASE, "WorkerBase.init_device"),
        (WORKER_BASE, "WorkerBase.load_model"),
    ],
)
def test_a_renamed_part_of_model_loading_refuses_start_up(vllm, config, module, path):
    rename(vllm[module], path)
    assert_refuses_start_up(config, f"{module}.{path}")


def test_a_moved_module_refuses_start_up(monkeypatch, config):
    monkeypatch.setitem(sys.modules, LOADER, None)
    assert_refuses_start_up(config, LOADER)


def test_a_failed_import_names_what_vllm_lacks_and_hides_no_other_failure():
    with pytest.raises(CannotStart) as raised, internals.checked_imports():
        exec("from vllm.v1.outputs import Gone")
    assert "vLLM 9.9.9 has no vllm.v1.outputs.Gone:" in str(raised.value)
    with pytest.raises(ImportError), internals.checked_imports():
        exec("from json import Gone")


@pytest.mark.parametrize("method", ["embed_multimodal", "embed_input_ids"])
def test_a_renamed_model_method_refuses_start_up(config, model_class, method):
    rename(model_class, method)
    assert_refuses_start_up(config, f"Qwen.{method}")


@pytest.mark.parametrize(
    "name",
    [
        "use_deepstack",
        "deepstack_num_level",
        "multiscale_dim",
        "deepstack_input_embeds",
        "deepstack_input_embeds_num_tokens",
    ],
)
def test_a_renamed_deepstack_attribute_refuses_only_a_model_that_has_it(config, model_class, name):
    rename_in_code(model_class.deepstack, name)
    assert_refuses_start_up(config, f"{name} in Qwen")
    config.model_config.hf_config.vision_config.deepstack_visual_indexes = []
    start_visual_tokens(config)


def test_the_subclass_replaces_a_class_that_vllm_has_already_resolved(vllm, config, model_class):
    internals.replace_model_class(config, with_shared_tokens)
    subclass, architecture = vllm[LOADER].get_model_architecture(config.model_config)
    assert subclass.__bases__ == (SharedTokensMixin, model_class)
    assert subclass.__name__ == architecture == "Qwen"

    model = subclass(vllm_config=config, prefix="")
    assert model.deepstack() == (True, 2, 32, [(8, 16), (8, 16)], 0)
    tokens = torch.randn(3, 48)
    shared = SharedTokens(tokens, MemoryFile())
    shared.fill(tokens)
    opened = model.embed_multimodal(**{HANDLE_FIELD: [shared.handle]})
    (embedded,) = model.embed_input_ids(torch.zeros(3), opened, is_multimodal=None)
    torch.testing.assert_close(embedded, tokens.half(), rtol=0, atol=0)


@pytest.mark.parametrize("width", [128, 256])
def test_the_kernels_score_choices_from_a_table_of_either_width(runner, caplog, width):
    runner.sampler.logprob_token_ids_state.token_ids.gpu = token_table(width)
    install_sampler(runner)
    assert not caplog.records

    ids, hidden = [150, 7, 42], torch.randn(1, 16, device=DEVICE)
    params = Namespace(allowed_token_ids=ids, logprob_token_ids=ids, temperature=0)
    output, _, _ = runner.step(3, params, hidden)
    expected = runner.get_model().compute_logits(hidden)[0, ids].log_softmax(-1)
    assert output.sampled_token_ids.tolist() == [[ids[expected.argmax()]]]
    torch.testing.assert_close(output.logprobs_tensors.logprobs[0, 1:], expected)

    if width > 128:  # The table holds more than the kernel scores.
        params.allowed_token_ids = params.logprob_token_ids = list(range(129))
        assert runner.step(3, params, hidden) == "vLLM's own"


@pytest.mark.parametrize(
    "path",
    [
        "sample",
        "get_model",
        "speculator",
        "vocab_size",
        "max_num_reqs",
        "req_states.prefill_len.gpu",
        "sampler",
        "sampler.add_request",
        "sampler.sampling_states.seeds.np",
        "sampler.sampling_states.any_explicit_seed",
        "sampler.logprob_token_ids_state.token_ids.gpu",
        "sampler.logprob_token_ids_state.num_token_ids.gpu",
        "sampler.logprob_token_ids_state.max_num_token_ids",
    ],
)
def test_a_renamed_runner_attribute_leaves_the_kernels_out(runner, caplog, path):
    rename(runner, path)
    assert_kernels_left_out(runner, caplog, f"vLLM 9.9.9 has no GPUModelRunner.{path}")


@pytest.mark.parametrize("name", ["sample", "add_request"])
def test_a_method_that_vllm_no_longer_calls_leaves_the_kernels_out(runner, caplog, name):
    rename_in_code(type(runner).step, name)
    assert_kernels_left_out(runner, caplog, f"use of {name} in Runner")


@pytest.mark.parametrize(
    "sample",
    [
        lambda self, input_batch, hidden_states, grammar_output: None,
        lambda self, hidden_states, input_batch, grammar_output, more: None,
        # vLLM could pass this one, and telecine's method would not take it.
        lambda self, hidden_states, input_batch, grammar_output, more=None: None,
    ],
)
def test_changed_parameters_leave_the_kernels_out(runner, caplog, sample):
    type(runner).sample = sample
    assert_kernels_left_out(runner, caplog, "GPUModelRunner.sample(hidden_states, input_batch")


@pytest.mark.parametrize("name", BATCH_FIELDS)
def test_a_renamed_batch_field_leaves_the_kernels_out(vllm, runner, caplog, name):
    others = [field.name for field in fields(vllm[INPUT_BATCH].InputBatch) if field.name != name]
    vllm[INPUT_BATCH].InputBatch = make_dataclass("InputBatch", [*others, f"renamed_{name}"])
    assert_kernels_left_out(runner, caplog, f"InputBatch.{name}:")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (INPUT_BATCH, "InputBatch"),
        (INPUT_BATCH, "get_num_sampled_and_rejected"),
        ("vllm.v1.outputs", "LogprobsTensors"),
        ("vllm.v1.worker.gpu.sample.output", "SamplerOutput"),
        ("vllm.model_executor.layers.vocab_parallel_embedding", "UnquantizedEmbeddingMethod"),
    ],
)
def test_a_renamed_class_or_function_leaves_the_kernels_out(vllm, runner, caplog, module, name):
    rename(vllm[module], name)
    assert_kernels_left_out(runner, caplog, f"{module}.{name}")


def test_a_renamed_warm_up_method_leaves_the_kernels_out(vllm, caplog):
    assert internals.can_install_sampler()
    rename(vllm[WORKER_BASE], "WorkerBase.compile_or_warm_up_model")
    assert not internals.can_install_sampler()
    (record,) = caplog.records
    assert "kernels are left out" in record.message
    assert "WorkerBase.compile_or_warm_up_model" in record.message


def test_a_narrow_token_table_leaves_the_kernels_out(runner, caplog):
    runner.sampler.logprob_token_ids_state.token_ids.gpu = token_table(64)
    assert_kernels_left_out(runner, caplog, "rows of 128 tokens")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("masked_token_ids", "masked_token_ids"), ("speculator", "speculative decoding")],
)
def test_a_feature_that_the_kernels_would_skip_leaves_them_out(runner, caplog, name, cause):
    setattr(runner, name, torch.tensor([5]))
    assert_kernels_left_out(runner, caplog, cause)


def test_a_vllm_with_only_the_v2_runner_gets_the_kernels(config):
    assert wants_kernels(config)
    config.use_v2_model_runner = False
    assert not wants_kernels(config)


def test_a_renamed_triton_switch_gets_a_warning_and_is_not_created(vllm, caplog):
    internals.disable_triton_top_k_top_p()
    assert vllm[TOP_K_TOP_P].HAS_TRITON is False
    rename(vllm[TOP_K_TOP_P], "HAS_TRITON")
    internals.disable_triton_top_k_top_p()
    (record,) = caplog.records
    assert "HAS_TRITON" in record.message
    assert not hasattr(vllm[TOP_K_TOP_P], "HAS_TRITON")
