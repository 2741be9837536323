import pytest

from telecine_media.reader import open_reader
from telecine_server.metrics import DecodeMetrics


@pytest.fixture
async def reader():
    async with open_reader("pyav", observer=DecodeMetrics()) as reader:
        yield reader
