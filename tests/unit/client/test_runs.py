import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine import Answer, Receipt, TelecineError
from telecine.evals.group import Group
from telecine.evals.runner import interleave
from telecine.evals.store import Attempt, Record, open_run
from telecine.evals.throughput import measure

# A line of answers.jsonl in format 1, which every later release must read.
FORMAT_1 = (
    '{"id":"q","group":"001","answer":{"text":"A","finish_reason":"stop","choice_probabilities":{},'
    '"receipt":{"prompt_tokens":300,"cached_prompt_tokens":0,"generated_tokens":2,"media":[{'
    '"media_id":"ab","plan":{"frame_indices":[0],"timestamps":[0.0],"frame_count":9,'
    '"duration_seconds":36.0,"width":4,"height":2},"visual_tokens":64,"visual_cache":"miss",'
    '"decoder":"pyav"}],"stage_seconds":{"decode":0.5},"sampler":"vllm","prompt_token_ids":[]}},'
    '"error":null,"latency_seconds":1.0,"sitting":1,"elapsed_seconds":2.0}\n'
)


def record(name, sitting, elapsed):
    answer = Answer("A", "stop", {}, Receipt(100, 0, 1, [], {}, "vllm", []))
    times = {"latency_seconds": elapsed, "elapsed_seconds": elapsed}
    return Record(id=name, group="1", answer=answer, sitting=sitting, **times)


def test_format_1_opens(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "settings": {"a": 1}}))
    (tmp_path / "answers.jsonl").write_text(FORMAT_1)
    with open_run(tmp_path, {"a": 1}, {}) as run:
        assert run.latest["q"].answer.text == "A"
        assert measure(run.history).video_hours_per_second == pytest.approx(0.005)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(TelecineError, match="newer telecine"), open_run(tmp_path, {}, {}):
        pass


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(TelecineError, match="not a run"), open_run(tmp_path, {}, {}):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]


def test_one_writer_at_a_time(tmp_path):
    with (
        open_run(tmp_path, {}, {}),
        pytest.raises(TelecineError, match="another telecine"),
        open_run(tmp_path, {}, {}),
    ):
        pass


def test_resuming_does_not_inflate_throughput():
    speed = measure([record("a", 1, 4), record("b", 1, 8), record("c", 2, 1), record("d", 2, 2)])
    assert (speed.seconds, speed.questions_per_second) == (10, 0.4)
    assert speed.latency_seconds == {"p50": 2, "p90": 8, "p99": 8}


@given(st.lists(st.integers(0, 10**9), min_size=2))
def test_videos_go_smallest_and_largest_by_turns(sizes):
    order = [group.size_bytes for group in interleave([Group("", size, []) for size in sizes])]
    assert order[::2] + order[1::2][::-1] == sorted(sizes)


def test_time_after_an_attempts_last_answer_counts():
    def lasting(seconds):
        return Attempt(started="", seconds=seconds, client={}, servers=[], groups_at_once=1)

    speed = measure([record("a", 1, 4), record("b", 3, 1)], {1: lasting(6), 2: lasting(3)})
    assert speed.seconds == 10


def test_a_run_with_no_answer_yet_takes_other_settings(tmp_path):
    with open_run(tmp_path, {"frames": 64}, {}) as run:
        run.add(record("a", 1, 1).model_copy(update={"answer": None, "error": "too large"}))
    with open_run(tmp_path, {"frames": 8}, {}) as run:
        assert (run.settings, run.history) == ({"frames": 8}, [])


def test_a_long_setting_is_shown_where_it_differs(tmp_path):
    with open_run(tmp_path, {"prompt": "word " * 99 + "old"}, {}) as run:
        run.add(record("a", 1, 1))
    with (
        pytest.raises(TelecineError, match=r'prompt was ….{50,70}old", and is now ….*new"'),
        open_run(tmp_path, {"prompt": "word " * 99 + "new"}, {}),
    ):
        pass
