import pytest

from telecine_media.startup import open_reader


@pytest.fixture
async def reader():
    async with open_reader("pyav") as reader:
        yield reader
