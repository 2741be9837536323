"""Any number of tensors can be in shared memory, whatever the limit on open files."""

import asyncio
import gc
import os

import psutil
import pytest
import torch

from telecine_server.cache.entry_file import read_entry, write_entry
from telecine_server.engine.vllm import shared_tokens
from telecine_server.engine.vllm.shared_tokens import SharedTensorPool, open_shared
from telecine_server.storage import shared_memory
from tests.support.disk_faults import open_file_limit
from tests.support.servers import eventually


async def test_several_prompts_of_a_thousand_images_fit_in_1024_descriptors():
    async def prompt(name):
        tensors = [torch.randn(1 + n % 70, 16).to(dtypes[n % 3]) for n in range(1000)]
        return [(await pool.share(f"{name}{n}", each), each) for n, each in enumerate(tensors)]

    gc.collect()
    pool, dtypes = SharedTensorPool(), (torch.float32, torch.float16, torch.bfloat16)
    before = psutil.Process().num_fds()
    with open_file_limit(1024):
        for items in await asyncio.gather(*map(prompt, "abc")):
            for shared, tokens in items:
                torch.testing.assert_close(open_shared(shared.handle), tokens, rtol=0, atol=0)
    assert psutil.Process().num_fds() <= before + 257


async def test_freeing_part_of_an_arena_returns_its_memory_and_changes_no_tensor(monkeypatch):
    monkeypatch.setattr(shared_memory, "_SHARE_OF_DESCRIPTORS", 0)
    monkeypatch.setattr(shared_tokens, "_IDLE_COUNT", 0)
    pool, tensors = SharedTensorPool(), [torch.randn(1000, 250) for _ in range(3)]
    held = [await pool.share(str(n), tokens) for n, tokens in enumerate(tensors)]
    handles = [each.handle for each in held]
    cached_by_vllm, descriptor = open_shared(handles[1]), int(handles[1][1])
    blocks = os.fstat(descriptor).st_blocks
    del held[1]
    await asyncio.sleep(0)
    eventually(lambda: os.fstat(descriptor).st_blocks < 0.7 * blocks)
    assert torch.equal(cached_by_vllm, tensors[1])
    assert all(torch.equal(open_shared(handles[n]), tensors[n]) for n in (0, 2))
    with pytest.raises(RuntimeError, match="let go"):
        open_shared(handles[1])


async def test_a_large_entry_from_the_disk_reaches_vllm_without_a_copy(tmp_path):
    written = torch.randn(2**10, 2**12)
    write_entry(tmp_path / "entry", "a", written)
    tokens = read_entry(tmp_path / "entry", "a")
    shared = await SharedTensorPool().share("a", tokens)
    in_vllm = open_shared(shared.handle)
    assert torch.equal(in_vllm, written)
    tokens[0, 0] = written[0, 0] = 7
    before = psutil.Process().num_fds()
    del tokens, shared
    assert psutil.Process().num_fds() == before - 1
    assert torch.equal(in_vllm, written)
