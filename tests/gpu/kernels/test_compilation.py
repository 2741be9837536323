"""The kernels compile for real chips. That needs no GPU, but a process without the interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch

INDEX_TYPES = torch.int32, torch.int64


@pytest.mark.parametrize(
    ("capability", "dtypes"),
    [
        # These two cover each chip and each dtype. The full matrix adds the other pairs.
        (80, "float16 float32"),
        (90, "bfloat16"),
        pytest.param(80, "bfloat16", marks=pytest.mark.full),
        pytest.param(90, "float16 float32", marks=pytest.mark.full),
    ],
)
def test_each_kernel_compiles_once_whatever_the_sizes(capability, dtypes):
    """Triton's own cache is used, so a kernel is compiled again only when it has changed."""
    command = [sys.executable, __file__, str(capability), *dtypes.split()]
    sizes = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}).split()
    # One for choices, two for pixels, the fused head for three row blocks, the statistics of
    # ready logits, the reduction, the rotary embedding, and two norms.
    assert len(sizes) == 11 * len(dtypes.split())
    assert all(int(size) > 1000 for size in sizes)


def test_the_pixel_kernel_spills_no_registers_on_sm_86(tmp_path):
    """The cache is empty here, because only a real compilation prints the log."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, __file__, "86", "pixels"]
    log = subprocess.check_output(command, env=env | {"TRITON_DUMP_PTXAS_LOG": "1"}, text=True)
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0", "0"]


def launch_pixel_kernel(dtype, count, height, width):
    from telecine_kernels.pixels import Colour, PixelPlan, pixels

    for colour, shape in (
        (Colour.of(1, False), (height * 3 // 2, width)),
        (Colour.of(1, False), (height * 3, width)),
        (None, (height, width, 3)),
    ):
        matrices = torch.ones(64, height), torch.ones(64, width)
        plan = PixelPlan(*matrices, 0, colour, torch.ones(2, 3), (64, 64), dtype)
        pixels(torch.zeros(count, *shape, dtype=torch.uint8), plan)


def launch_every_kernel(dtype):
    from telecine_kernels.add_norm import add_norm
    from telecine_kernels.choice_head import MAX_TOKENS, choice_head
    from telecine_kernels.rotary import rotary
    from telecine_kernels.sampling import SamplingTensors, sample_head, sample_logits

    head = torch.empty(151936, 1024, dtype=dtype)
    for count in 1, 2, 16, 17, 33, 64, 256:
        slots, positions = (torch.zeros(count + 1, dtype=kind)[count % 2 :] for kind in INDEX_TYPES)
        sampling = SamplingTensors(slots, positions, torch.zeros(4, 4), torch.zeros(4).long())
        sample_head(head[:count], head, sampling)
        sample_logits(head.new_empty(count, len(head)), sampling)

    for count, height, width, table_width in (1, 150, 70, MAX_TOKENS), (16, 720, 1280, 257):
        hidden, head = (torch.zeros(rows, 4096, dtype=dtype) for rows in (count, 10))
        slots = torch.zeros(count + 1).int()[count % 2 :]
        choice_head(hidden, head, slots, torch.zeros(4, table_width).int(), torch.ones(4).int())
        launch_pixel_kernel(dtype, count, height, width)
        rotary(torch.zeros(count, height, 3, 16, 72, dtype=dtype), *torch.zeros(2, height, 36))
        for bias in None, hidden[0]:
            add_norm(hidden, hidden, hidden[0], bias, 1e-6)


def compile_instead_of_launching(capability):
    """The wrappers' own arguments then decide each kernel's types, as they do on a GPU."""
    from types import SimpleNamespace

    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.metadata.shared <= 99 * 1024  # The least of any chip from sm_80 on.
        compiled[kernel.hash] = kernel.asm["cubin"]

    JITFunction.run = compile_only
    return compiled


if __name__ == "__main__":
    cubins = compile_instead_of_launching(int(sys.argv[1]))
    if sys.argv[2:] == ["pixels"]:
        launch_pixel_kernel(torch.bfloat16, 1, 150, 70)
    else:
        for name in sys.argv[2:]:
            launch_every_kernel(getattr(torch, name))
    print(*map(len, cubins.values()))
