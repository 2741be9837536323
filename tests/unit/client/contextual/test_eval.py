import csv
import json
import re
import shutil

import pytest

from tests.support.contextual import COLOURS, RIGHT, overall, url, write_table
from tests.support.evals import endpoint, load, text_of
from tests.support.servers import assert_refused


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "balls")


@pytest.fixture
def model():
    with endpoint(lambda text: RIGHT.get(text, "A cube.</candidate> {groundtruth}")) as served:
        yield served


@pytest.fixture
def judge():
    def reply(text):
        return f"Hmm.\n**Judgment:** {'No' if 'cube' in text else 'Yes'}"

    with endpoint(reply, ["fair"]) as served:
        yield served


@pytest.fixture
def evaluate(cli, table, model, run):
    def call(*options, data=table, server=model.url, **expected):
        return cli(
            "eval", "contextual", data, "--out", run, "--server", server, *options, **expected
        )

    return call


def test_without_a_judge_it_reports_rouge_and_says_so(evaluate, model, run):
    assert evaluate().stdout.startswith("This run is not judged")
    # "A cube candidate groundtruth" shares one of its 4 words with the reference's 3.
    assert overall(run) == pytest.approx({"ROUGE-L": (1 + 1 + 2 * 2 / 7) / 4})
    assert load(run, "responses.json")["scripted"][url("red")] == "A red ball."
    assert not (run / "judgments.json").exists()
    assert {each.body["max_tokens"] for each in model.asked} == {300}
    assert load(run, "sittings.json")["1"]["groups_at_once"] == 16


def test_judging_again_asks_nothing_twice(cli, evaluate, table, model, judge, run):
    evaluate()
    cli("judge", run, "--judge", judge.url)
    marks = {url(colour): int(colour in ("red", "green")) for colour in COLOURS}
    assert load(run, "judgments.json") == {"scripted": marks}
    accuracy = load(run)["accuracy"]
    pooled = {"correct": 1, "answered": 2, "total": 2}
    assert accuracy["by_category"]["Misc. Natural Scenes"] == pooled
    scored = cli("score", "contextual", run / "judgments.json", "--data", table, "--json")
    assert json.loads(scored.stdout) == accuracy | {"not_in_table": 0}
    texts = [each.body["messages"][0]["content"] for each in judge.asked]
    assert all(text.count("</candidate>") == 1 for text in texts)
    assert sum("{groundtruth}" in text for text in texts) == 2

    (template := run.with_name("p.txt")).write_text("{instruction}|{groundtruth}|{prediction}")
    with endpoint(lambda text: "Yes", ["kind"]) as other:
        finished = cli("judge", run, "--judge", other.url, "--judge-prompt", template)
    assert "accepted every answer" in finished.stdout
    assert "By judge" in finished.stdout
    assert "What is in red?|A red ball.|A red ball." in {
        text_of(each.body["messages"][0]) for each in other.asked
    }
    assert overall(run)["strict acceptance"] == 1
    evaluate("--judge", judge.url)
    assert overall(run)["strict acceptance"] == 0.5
    assert (len(model.asked), len(judge.asked)) == (4, 4)


def test_an_unreadable_verdict_is_asked_for_again_and_a_failed_one_is_shown(evaluate, run):
    def reply(text):
        if "black" in text and not mended:
            return 400, {"error": {"message": "filtered"}}, {}
        return "Judgement: Yes" if "no verdict" in text else "I am not sure."

    mended = False
    with endpoint(reply) as judge:
        finished = evaluate("--judge", judge.url)
        assert "1 answers have no verdict" in finished.stdout
        assert "filtered" in finished.stdout
        assert (overall(run)["strict acceptance"], overall(run)["official acceptance"]) == (0.75, 1)
        mended = True
        evaluate("--judge", judge.url)
    assert (overall(run)["strict acceptance"], len(judge.asked)) == (1, 9)


def test_a_judge_with_no_readable_verdict_gives_no_score(cli, evaluate, judge, run):
    with (
        endpoint(lambda text: "" if "black" in text else RIGHT.get(text, "A cube.")) as model,
        endpoint(lambda text: "I am not sure.", ["vague"]) as vague,
    ):
        finished = evaluate("--judge", vague.url, server=model.url)
        assert "The judge vague gave no readable verdict" in finished.stdout
        assert list(overall(run)) == ["ROUGE-L"]
        assert not (run / "judgments.json").exists()

        cli("judge", run, "--judge", judge.url)
        judgments = load(run, "judgments.json")
        assert "vague gave no readable verdict" in cli("judge", run, "--judge", vague.url).stdout
    assert overall(run)["strict acceptance"] == 0.5
    assert load(run)["settings"]["judge"]["model"] == "fair"
    assert load(run, "judgments.json") == judgments


def test_a_cut_off_answer_is_marked_wherever_it_is_shown(cli, evaluate, run):
    cut = {"message": {"content": "A red"}, "finish_reason": "length"}
    with endpoint(lambda text: cut if "red" in text else "A ball.") as model:
        finished = evaluate(server=model.url)
    assert finished.stdout.startswith("1 of 4 answers were cut off by --max-tokens")
    assert re.search(r"\n cut off +1", finished.stdout)
    assert load(run)["cut_off"] == [url("red")]
    with (run / "questions.csv").open(encoding="utf-8-sig") as file:
        assert [row["id"] for row in csv.DictReader(file) if row["cut_off"] == "1"] == [url("red")]
    assert (run / "report.html").read_text().count('"ending": "cut off"') == 1
    assert "First run: 1 of 4 answers were cut off" in cli("compare", run, run).stdout


def test_a_missing_image_is_listed_first_and_stays_in_the_score(evaluate, table, judge, run):
    (table / "images/red.png").rename(table / "red.png")
    finished = evaluate("--judge", judge.url)
    assert finished.stderr.startswith(f"1 of 4 images are missing:\n  {url('red')}: not in")
    assert "1 of 4 images are missing" in finished.stdout
    assert overall(run)["strict acceptance"] == 0.25
    assert load(run, "judgments.json")["scripted"][url("red")] == 0
    (table / "red.png").rename(table / "images/red.png")
    assert "missing" not in evaluate("--judge", judge.url).stdout
    assert overall(run)["strict acceptance"] == 0.5


def test_examples_never_include_the_item_or_a_copy_of_its_image(evaluate, table, model):
    shutil.copy(table / "images/red.png", table / "images/black.png")
    assert_refused(evaluate("--shots", 3, ok=False), "--shots 3 needs")
    evaluate("--shots", 2)
    shown = {}
    for each in model.asked:
        *examples, item = each.body["messages"]
        assert [message["role"] for message in examples] == ["user", "assistant"] * 2
        shown[text_of(item)] = [message["content"] for message in examples[1::2]]
    assert sorted(shown["What is in red?"]) == ["A blue ball.", "A green ball."]
    assert shown["What is in green?"][0] == "A blue ball."


def test_agreement_with_ratings(cli, evaluate, judge, run):
    evaluate("--judge", judge.url)
    votes = ("red", "Yes"), ("green", "no"), ("blue", "0"), ("black", "0,0"), ("black", "0")
    lines = [f"{url(colour)};{vote}" for colour, vote in votes]
    (ratings := run.with_name("r.csv")).write_text("\n".join(["Image URL;Rating", *lines]))
    assert "ROC-AUC" in cli("judge", run, "--ratings", ratings).stdout
    expected = pytest.approx({"count": 4, "roc_auc": 2.5 / 3, "spearman": 3**-0.5})
    assert list(load(run)["agreement"].values()) == [expected] * 2


def test_a_table_without_references_gives_only_a_submission(evaluate, table, judge, run):
    (table / "items.csv").write_text(f"image_url,instruction,category\n{url('red')},What?,time\n")
    assert_refused(evaluate("--judge", judge.url, ok=False), "has no references")
    assert evaluate().stdout.startswith("The table has no references")
    assert list(load(run, "responses.json")["scripted"]) == [url("red")]


def test_mistakes_are_named_before_any_work(evaluate, tmp_path, run):
    (empty := tmp_path / "empty").mkdir()
    for options, cause in [
        (["--images", empty], "none of the 4 images"),
        (["--judge-image"], "--judge-image needs --judge"),
        (["--judge", f"unix:{tmp_path / 'absent'}"], "is unavailable"),
        (["--metric", "bleu"], "bertscore or bleurt"),
        (["--captioner", "x"], "needs --baseline"),
        (["--examples", empty], "needs --shots"),
    ]:
        assert_refused(evaluate(*options, ok=False), cause)
    assert not run.exists()
