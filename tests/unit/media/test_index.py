from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from telecine_media.backends.pyav import packets
from telecine_media.backends.pyav.probe import probe
from tests.support.media import clip, plain_index


@st.composite
def indexes(draw):
    pts = list(accumulate(draw(st.lists(st.integers(1, 50), min_size=1, max_size=200))))
    keyframes = sorted({pts[0]} | draw(st.sets(st.sampled_from(pts))))
    return plain_index(pts, keyframes)


@given(indexes(), st.integers(1, 300))
def test_spread_frames_are_distinct_even_and_reach_both_ends(index, count):
    frames = index.spread_evenly(count)
    assert len(frames) == min(count, index.frame_count)
    assert frames[0] == 0
    if len(frames) > 1:
        gaps = [b - a for a, b in pairwise(frames)]
        assert frames[-1] == index.frame_count - 1
        assert 1 <= min(gaps) >= max(gaps) - 1


@given(indexes(), st.data())
def test_each_frame_is_in_one_run_from_its_nearest_keyframe(index, data):
    wanted = sorted(data.draw(st.sets(st.integers(0, index.frame_count - 1))))
    runs = index.runs(wanted)
    assert [frame for run in runs for frame in run.indices] == wanted
    assert len({run.keyframes[0] for run in runs}) == len(runs)
    for run in runs:
        assert run.pts == index.pts[run.indices].tolist()
        for pts in run.pts:
            assert run.keyframes[0] == index.keyframes[index.keyframes <= pts].max()


def test_an_mp4_is_indexed_without_demuxing_it(tmp_path, monkeypatch):
    path, demuxed, collect = clip(tmp_path / "clip.mp4", 900, size=(32, 32)), [], packets._collect

    def counting(stream):
        stream = list(stream)
        demuxed.extend(stream)
        return collect(stream)

    monkeypatch.setattr(packets, "_collect", counting)
    assert probe(str(path)).frame_count == 900
    assert len(demuxed) < 200
