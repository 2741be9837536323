import json
import re

import pytest

from tests.support.servers import assert_refused


def results(responses=("A", "Best answer: A", "No idea", "a]", None)):
    questions = [
        {"question_id": f"1-{n}", "task_type": "[bold]Counting", "answer": "A", "response": text}
        for n, text in enumerate(responses)
    ]
    video = {"video_id": "1", "duration": "short", "domain": "Sport", "sub_category": "Golf, ]"}
    return [video | {"questions": questions}]


@pytest.fixture
def score(cli, tmp_path):
    def call(text, *options, **expected):
        path = tmp_path / "r.json"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("score", "video-mme", path, *options, **expected)

    return call


def test_official_drops_unanswered_questions_and_strict_counts_them(score):
    scores = json.loads(score(json.dumps(results()), "--json").stdout)
    official = {"correct": 1, "answered": 2, "total": 5}
    assert scores["overall"] == scores["by_sub_category"]["Golf, ]"] == official
    assert scores["strict"]["by_duration"]["short"] == {"correct": 3, "answered": 3, "total": 5}
    table = score(json.dumps(results())).stdout
    assert re.search(r"\[bold\]Counting +60\.0/50\.0", table)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: re.sub(r"(\S)(\n *[\]}])", r"\1,\2", text),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"short"', '"Short "').replace('r": "A"', 'r": "a"'),
        lambda text: text.replace('"video_id": "1"', '"video_id": 1'),
    ],
    ids=["trailing commas", "windows", "letter case", "number for an id"],
)
def test_files_as_people_save_them(score, saved):
    clean = json.dumps(results(), indent=2)
    assert saved(clean) != clean
    expected = json.loads(score(clean, "--json").stdout)
    assert json.loads(score(saved(clean), "--json").stdout) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Invalid JSON"),
        ("[]", "no questions"),
        ("{}", "valid array"),
        (json.dumps(results()).encode("utf-16"), "not UTF-8"),
        (json.dumps(results() * 2), "question 1-0 2 times"),
        (json.dumps(results()).replace('"response"', '"reply"'), "questions 1, response"),
        (json.dumps(results()).replace("short", "brief"), "video 1, duration"),
    ],
)
def test_a_faulty_file_is_refused(score, text, cause):
    assert_refused(score(text, ok=False), cause)


def test_every_figure_of_the_official_scorer(cli, real_data):
    folder = real_data / "video-mme"
    run = cli("score", "video-mme", folder / "made_up_results.json", "--json")
    scores = json.loads(run.stdout)
    sections = {
        "Video Categories": "by_domain",
        "Video Domains": "by_domain",
        "Video Sub Categories": "by_sub_category",
        "Task Categories": "by_task_type",
    }
    checked = 0
    for line in (folder / "made_up_results.official.txt").read_text().splitlines():
        if line.startswith("Evaluation on"):
            part = scores["within_duration"].get(line.split()[-1], scores)
        elif line in sections:
            cells = part[sections[line]]
        elif figure := re.fullmatch(r"(.+): +([\d.]+)%", line):
            cell = part["overall"] if figure[1] == "Overall" else cells[figure[1]]
            assert f"{100 * cell['correct'] / cell['answered']:.1f}" == figure[2], line
            checked += 1
    assert checked == 4 * (6 + 30 + 12 + 1)
