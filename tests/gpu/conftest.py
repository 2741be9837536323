import pytest

from tests.support.cuda_jobs import cuda_process


@pytest.fixture(scope="module")
def on_cuda():
    """Runs a function of `cuda_jobs`. The stand-in cannot be taken out of a process again."""
    with cuda_process() as process:
        yield lambda job, *arguments, **options: process.submit(job, *arguments, **options).result()
