"""Each kernel compiles for real chips, which needs no GPU but cannot be done in the interpreter."""

import os
import subprocess
import sys


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    sizes = subprocess.check_output([sys.executable, __file__], env=env).split()
    assert len(sizes) == 2 * 3 * 3
    assert all(int(size) > 1000 for size in sizes)


def variants(dtype):
    """Each kernel's module and function, its argument types and its constants."""
    from telecine_kernels import choice_head, pixels

    types = [dtype, dtype, "*i32", "*i32", "*i32", "*i64", "*fp32"]
    yield choice_head, choice_head.choice_head_kernel, types, {"HIDDEN": 4096}
    types = ["*u8", dtype, "*fp32", *["*fp16", "*i32", "*i32"] * 2, *["i32"] * 5, ("fp32",) * 6]
    for planar in True, False:
        yield pixels, pixels.pixels_kernel, types, {"PLANAR": planar}


if __name__ == "__main__":
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    for capability in 80, 90:
        for dtype in "*bf16", "*fp16", "*fp32":
            for module, kernel, types, constants in variants(dtype):
                constants |= module.TILE
                types = types + ["constexpr"] * len(constants)
                source = ASTSource(
                    kernel, dict(zip(kernel.arg_names, types, strict=True)), constants
                )
                target, options = GPUTarget("cuda", capability, 32), {"num_warps": module.NUM_WARPS}
                print(len(triton.compile(source, target, options).asm["cubin"]))
