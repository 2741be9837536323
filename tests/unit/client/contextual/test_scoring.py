import json
from itertools import product
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine.evals.tasks.contextual.dataset import CATEGORIES, read_source
from telecine.evals.tasks.contextual.images import gather
from telecine.evals.tasks.contextual.ocr import Box, laid_out
from telecine.evals.tasks.contextual.published import published
from telecine.evals.tasks.contextual.ratings import Agreement
from telecine.evals.tasks.contextual.verdicts import REMINDER, RUBRIC, read_verdict
from tests.support.servers import assert_refused


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("They agree.\nJudgement: Yes", True),
        ('**Judgment**: "no".', False),
        ("Judgement: No, yes is not what the reference says", False),
        ("Judgement: Yes\nWait, the price differs.\nJudgement: No", False),
        ("<think>Judgement: Yes</think>\nJudgement:\nNo", False),
        ("<think>Judgement: Yes", None),
        ("yes.", True),
        ("Yes, the sign is red, but", None),
        ("Judgement: Yes or No", None),
        ('"Judgement: Yes" or "Judgement: No"', None),
        ("Judgement: Not sure", None),
        (RUBRIC, None),
        (REMINDER, None),
    ],
)
def test_reading_a_verdict(reply, verdict):
    assert read_verdict(reply) is verdict


def test_layout_keeps_lines_columns_and_gaps():
    boxes = [Box("$7", 100, 42, 120, 52), Box("Tea", 0, 40, 30, 50), Box("Menu", 50, 0, 90, 10)]
    assert laid_out(boxes) == "     Menu\n\n\nTea       $7"


@given(st.lists(st.tuples(*[st.integers(0, 3000)] * 2, *[st.integers(0, 400)] * 2), max_size=12))
def test_layout_loses_and_joins_nothing(shapes):
    boxes = [Box(f"w{n}", x, y, x + w, y + h) for n, (x, y, w, h) in enumerate(shapes)]
    assert sorted(laid_out(boxes).split()) == sorted(box.text for box in boxes)


@given(
    st.lists(st.tuples(st.sampled_from([0, 0.2, 0.9]), st.sampled_from([0, 0.5, 1])), max_size=9)
)
def test_roc_auc_is_the_chance_of_ranking_an_accepted_answer_higher(pairs):
    scores, ratings = ({str(n): pair[side] for n, pair in enumerate(pairs)} for side in (0, 1))
    accepted, rejected = ([score for score, rating in pairs if rating == r] for r in (1, 0))
    wins = [(a > b) + (a == b) / 2 for a, b in product(accepted, rejected)]
    assert Agreement.of(scores, ratings).roc_auc == (pytest.approx(fmean(wins)) if wins else None)


def test_score_pools_natural_scenes_and_counts_what_was_not_judged(cli, tmp_path):
    rows = "a,?,stvqa\nb,?,ESTVQA\nc,?,estvqa\nd,?,time\n"
    (table := tmp_path / "t.csv").write_text(f"image_url,instruction,category\n{rows}")
    models = {"m": {"a": 1, "b": 0, "c": 1, "z": 1}, "other": {"z": 1}}
    (file := tmp_path / "j.json").write_text(json.dumps(models))
    command = "score", "contextual", file, "--data", table
    scores = json.loads(cli(*command, "--model", "m", "--json").stdout)
    assert (
        scores["overall"]
        == scores["strict"]["overall"]
        == {"correct": 2, "answered": 3, "total": 4}
    )
    assert scores["by_category"]["Misc. Natural Scenes"] == {
        "correct": 2,
        "answered": 3,
        "total": 3,
    }
    assert cli(*command, "--model", "m").stdout.startswith("1 judgments are of items that are not")
    assert_refused(cli(*command, ok=False), "has m, other: choose with --model")
    assert_refused(cli(*command, "--model", "other", ok=False), "none of the 1 judgments")
    file.write_text(json.dumps({"m": {"a": "A response."}}))
    assert_refused(cli(*command, ok=False), "not a file of judgments")


def test_the_real_files(cli, real_data, tmp_path):
    folder = real_data / "contextual"
    options = "--data", folder / "contextual_test.csv", "--json"
    scores = json.loads(cli("score", "contextual", folder / "gpt4_judgments.json", *options).stdout)
    assert scores["overall"] == {"correct": 5, "answered": 13, "total": 506}
    assert tuple(scores["by_category"]) == CATEGORIES
    sample = read_source(folder / "sample")
    urls = [item.image_url for item in sample.instructions]
    assert sample.images
    assert len(gather(urls, sample.images, tmp_path).found) == 8


def test_published_scores_go_only_with_their_own_set(real_data):
    validation, test = (
        read_source(real_data / "contextual" / f"contextual_{name}.csv").instructions
        for name in ("val", "test")
    )
    known = {item.image_url for item in validation}
    merged = validation + [item for item in test if item.image_url not in known]
    titles = [
        [table.title for table in published(items, None)]
        for items in (validation, merged, test, validation[1:])
    ]
    assert titles == [*[["Published validation scores"]] * 2, ["Published test scores"], []]
