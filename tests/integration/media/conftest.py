import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """The frames are small, so more threads would only spin on the decoders' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
