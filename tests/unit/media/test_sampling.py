from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine_media.errors import InvalidRequest
from telecine_media.frame_sampling import FramePlan, FrameSampling, plan_frames
from tests.support.media import plain_index

# Ten seconds at ten frames a second, starting late, with a keyframe every three seconds.
STEADY = plain_index(list(range(500, 1500, 10)), [500, 800, 1100, 1400])


def ends(index):
    return [0, index.frame_count - 1]


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, [0, 99]),
        ({"start": 2, "end": 5}, [20, 49]),
        ({"frame_count": 4}, [0, 33, 66, 99]),
        ({"frame_count": 3, "start": 9.05}, [91, 95, 99]),
        ({"frame_count": 500, "end": 0.3}, [0, 1, 2]),
        ({"frame_count": 4, "segment_middles": True}, [12, 37, 62, 86]),
        ({"frame_count": 6, "segment_middles": True}, [8, 24, 41, 58, 74, 90]),
        ({"frame_count": 9, "segment_middles": True, "end": 0.3}, [0, 1, 2]),
        ({"fps": 0.4}, [0, 25, 50, 75]),
        ({"fps": 3, "end": 1.05}, [0, 3, 6, 10]),
        ({"fps": 0.4, "frame_count": 4}, [0, 25, 50, 75]),
        ({"fps": 2, "frame_count": 4}, [0, 33, 66, 99]),
        ({"fps": 1e300, "end": 0.3}, [0, 1, 2]),
        ({"fps": 1e-300}, [0]),
        ({"times": [7.3, 0.29, 0.2, 10]}, [2, 73, 99]),
        ({"times": [1, 2, 8], "snap_to_keyframes": True}, [0, 30, 90]),
        ({"frame_count": 2, "start": 1, "end": 5, "snap_to_keyframes": True}, [30]),
    ],
)
def test_rules(options, frames):
    assert FrameSampling(**options).pick(STEADY, ends) == frames


def test_a_cap_on_a_rate_spreads_its_frames_in_time():
    index = plain_index([*range(0, 1000, 5), *range(1000, 6001, 100)])
    frames = FrameSampling(fps=2, frame_count=5).pick(index)
    assert index.timestamps(frames) == [0, 15, 30, 45, 60]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=100), st.data())
def test_at_any_rate_a_frames_own_time_finds_it(gaps, data):
    index = plain_index(list(accumulate(gaps)), time_base=(1001, 30000))
    frames = sorted(data.draw(st.sets(st.integers(0, len(gaps) - 1), min_size=1)))
    times = index.timestamps(frames)
    assert FrameSampling(times=times).pick(index, ends) == frames
    assert FrameSampling(frame_count=1, start=times[-1]).pick(index, ends) == frames[-1:]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=50), st.sampled_from([0.5, 1, 2, 25]))
def test_a_rate_takes_the_frames_showing_at_its_ticks(gaps, fps):
    index = plain_index(list(accumulate(gaps)))
    ticks = [tick / fps for tick in range(int(index.duration * fps) + 1)]
    showing = {index.frame_at(time) for time in ticks if time < index.duration}
    assert FrameSampling(fps=fps).pick(index, ends) == sorted(showing)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"frame_count": 5000}, "frame_count"),
        ({"fps": 0}, "fps"),
        ({"fps": float("nan")}, "fps"),
        ({"start": 3, "end": 3}, "before end"),
        ({"start": 11}, "lasts 10.000 s"),
        ({"times": [10.5]}, "10.5 s is not from 0 to 10 s"),
        ({"times": [float("nan")]}, "nan s"),
        ({"times": [1], "fps": 1}, "times cannot go with"),
        ({"segment_middles": True}, "needs a frame count"),
        ({"max_pixels": 0}, "max_pixels"),
    ],
)
def test_what_cannot_be_sampled_is_named(options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        FrameSampling(**options).pick(STEADY, ends)


def test_with_no_model_a_rule_must_be_given():
    with pytest.raises(InvalidRequest, match="give --frames"):
        FrameSampling(start=1).pick(STEADY)


def test_a_plan_has_the_frames_times_and_size():
    sampling = FrameSampling(frame_count=2, start=2, max_pixels=96 * 80)
    plan = plan_frames(STEADY, sampling.pick(STEADY), sampling)
    assert plan == FramePlan([20, 99], [2.0, 9.9], 100, 10.0, width=96, height=80)


def test_a_rate_cannot_pass_the_frame_limit():
    with pytest.raises(InvalidRequest, match="5000 frames; the limit is 4096"):
        FrameSampling(fps=100).pick(plain_index(list(range(5000))), ends)


def test_non_square_pixels_are_corrected_only_when_asked():
    dvd = {"stored_width": 720, "stored_height": 576, "pixel_aspect": (64, 45)}
    assert FrameSampling().size(plain_index([0], **dvd).track) == (576, 720)
    sideways = plain_index([0], quarter_turns=1, **dvd).track
    assert FrameSampling(square_pixels=True).size(sideways) == (1024, 576)


@given(st.integers(1, 8000), st.integers(1, 8000), st.integers(1, 10**7))
def test_a_pixel_budget_is_kept_and_never_enlarges(width, height, budget):
    track = plain_index([0], stored_width=width, stored_height=height).track
    new_height, new_width = FrameSampling(max_pixels=budget).size(track)
    assert 1 <= new_height * new_width <= budget
    assert (new_height <= height, new_width <= width) == (True, True)
    if width * height <= budget:
        assert (new_height, new_width) == (height, width)
