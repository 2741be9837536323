"""A fault of the cache's disk fails no transcript, and loses none."""

import errno
from pathlib import Path

import torch

from telecine_media.reader import open_reader
from telecine_server.asr.transcripts import Transcripts
from telecine_server.config import SchedulerConfig
from telecine_server.scheduler import Scheduler
from telecine_server.storage.media_file import MediaFile
from tests.support.disk_faults import small_disk
from tests.support.media import clip
from tests.support.speech import sounding_clip


def transcripts_in(folder, reader):
    scheduler = Scheduler(SchedulerConfig(), 1000)
    return Transcripts("openai/whisper-tiny", folder, reader, scheduler, torch.device("cpu"), 0)


async def test_a_read_only_cache_folder_still_gives_a_transcript(say, tmp_path):
    video = sounding_clip(tmp_path / "a.mkv", {0: say("The red door is open.")})
    with small_disk(tmp_path / "disk") as disk:
        disk.make_read_only()
        async with open_reader("pyav") as reader:
            transcript = await transcripts_in(disk.path, reader).get(MediaFile("a", video))
    assert "door is open" in transcript.segments[0].text.lower()


async def test_a_read_error_does_not_remove_a_transcript(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    file = MediaFile("a", clip(tmp_path / "a.mp4"))
    async with open_reader("pyav") as reader:
        transcripts = transcripts_in(tmp_path, reader)
        await transcripts.get(file)
        (stored,) = (tmp_path / "transcripts-v1").iterdir()
        monkeypatch.setattr(Path, "read_bytes", fail)
        monkeypatch.setattr(Path, "write_bytes", fail)
        await transcripts.get(file)
    assert stored.exists()
