"""The peak memory of `telecine frames` and its workers, as the video grows to ten hours."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.videos import FOLDER, SECONDS, make_video


def peak_megabytes(path: Path, frames: int) -> dict[str, float]:
    command = [sys.executable, "-m", "telecine", "frames", path, "--frames", str(frames), "--json"]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        parent = psutil.Process(run.pid)
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [parent, *parent.children()]))
            time.sleep(0.01)
        shown = json.loads(run.communicate()[0])
    return {"peak_mb": round(peak / 1e6), "seconds": round(shown["seconds"], 2)}


if __name__ == "__main__":
    for seconds in *SECONDS.values(), 10 * 3600:
        video = make_video(FOLDER, seconds, None)
        print(json.dumps({"video_seconds": seconds, **peak_megabytes(video, 64)}), flush=True)
