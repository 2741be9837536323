import os
import shutil
import zipfile

import pytest

from telecine.demo import signs
from tests.support.evals import endpoint, hub, load
from tests.support.servers import assert_refused, telecine


@pytest.fixture
def evaluate(tmp_path, run):
    def call(benchmark, name, served, *options):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": served.url, "HF_HOME": str(tmp_path / "hub")}
        return telecine("eval", benchmark, name, "--out", run, *options, env=env, cwd=tmp_path)

    return call


def test_video_mme_fetches_archives_until_it_has_its_videos(evaluate, tiny_server, data, run):
    for number in 1, 2, 3, 4:
        with zipfile.ZipFile(data / f"videos_chunked_{number:02}.zip", "w") as archive:
            archive.write(data / (name := f"data/demo-{number}.mp4"), name)
    shutil.rmtree(data / "data")
    options = "--server", tiny_server.address, "--frames", 1, "--choices", "--duration", "short"
    with hub("someone/Video-MME", data) as served:
        finished = evaluate("video-mme", "someone/Video-MME", served, *options)
        assert finished.returncode == 0, finished.stderr
        assert_refused(evaluate("video-mme", "someone/else", served), "cannot be fetched")
    fetched = {each.path.rpartition("/")[2] for each in served.seen if ".zip" in each.path}
    assert fetched == {"videos_chunked_01.zip", "videos_chunked_02.zip"}
    assert load(run, "run.json")["data"] == f"someone/Video-MME@{'c' * 40}"
    assert load(run)["throughput"]["questions"] == 6


def test_contextual_by_name(evaluate, tmp_path, run):
    signs.write_dataset(folder := tmp_path / "signs")
    with hub("someone/val", folder) as served, endpoint(lambda text: "Exit") as model:
        options = "--server", model.url, "--images", folder / "images"
        finished = evaluate("contextual", "someone/val", served, *options)
    assert finished.returncode == 0, finished.stderr
    assert list(load(run, "responses.json")["scripted"].values()) == ["Exit"] * 2
