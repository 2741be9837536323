from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine_media.backends.pyav import packets
from telecine_media.backends.pyav.probe import _from_packets, probe
from tests.support.media import clip, plain_index, remux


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


@given(st.lists(st.integers(-15, 15), min_size=2, max_size=300))
def test_jitter_and_rounding_leave_a_rate_constant(jitter):
    pts = [round(number * 1000 / 29.97) + each for number, each in enumerate(jitter)]
    index = plain_index(pts, time_base=(1, 1000), end_pts=pts[-1] + 33)
    assert index.has_constant_rate
    assert index.spread_in_time(7) == index.spread_evenly(7)


def test_real_videos_have_a_constant_rate(real_data):
    videos = [path for path in (real_data / "videos").iterdir() if path.suffix != ".md"]
    assert {probe(str(path)).has_constant_rate for path in videos} == {True}


def test_a_last_frame_that_is_held_makes_the_rate_vary():
    assert not plain_index(range(0, 100, 10), end_pts=6000).has_constant_rate


@pytest.mark.parametrize(("first", "second"), [(0, 0), (10, 0), (10_000, 0), (0, 10_000)])
def test_joined_recordings_follow_each_other_whatever_their_clocks(tmp_path, first, second):
    source = clip(tmp_path / "clip.mp4", 20, size=(32, 32))
    parts = [
        remux(source, tmp_path / "part.ts", lambda frame, at=at: frame + 10 + at).read_bytes()
        for at in (first, second)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    index = probe(str(tmp_path / "joined.ts"))
    assert index.timestamps(range(40)) == pytest.approx([frame / 10 for frame in range(40)])
    assert index.duration == pytest.approx(4)


def test_a_repeated_stamp_leaves_the_other_frames_their_times(tmp_path):
    frames = [0, 1, 2, 2, 4, 50, 200, 201]
    source = clip(tmp_path / "clip.mp4", len(frames), size=(32, 32), options={"bf": "0"})
    index = probe(str(remux(source, tmp_path / "screen.mkv", lambda frame: frames[int(frame)])))
    assert index.timestamps(range(8)) == pytest.approx([at / 10 for at in frames], abs=0.002)


@pytest.mark.parametrize(("is_trimmed", "end_pts"), [(True, 80), (False, 100)])
def test_frames_cut_off_the_end_add_no_time(is_trimmed, end_pts):
    pts = np.array([0, 20, 40, 100, 60] if is_trimmed else [0, 20, 40, 60])
    listed = packets.Packets(pts, keyframe=pts == 0, discarded=pts > 60, last_duration=40)
    index = _from_packets(plain_index([0]).track, listed, first_pts=0, step=20)
    assert (index.frame_count, index.track.end_pts) == (4, end_pts)
