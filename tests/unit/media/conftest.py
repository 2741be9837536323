import pytest_asyncio

from telecine_media.reader import open_reader
from telecine_server.metrics import DecodeMetrics


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reader():
    """One pool of workers for a module, whose tests must then share its event loop."""
    async with open_reader("pyav", observer=DecodeMetrics()) as reader:
        yield reader
