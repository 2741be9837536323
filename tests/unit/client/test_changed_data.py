"""A rerun asks again about what has changed in the data, and about nothing else."""

import json
import os
import re
import shutil
import zipfile

import pytest

from telecine._transport import uploads
from tests.support.contextual import overall, url, write_table
from tests.support.evals import endpoint, figures, forget_inputs, load, records, results, text_of
from tests.support.media import ball, clip
from tests.support.scripted import ScriptedEngine, scripted_server_thread
from tests.support.servers import assert_refused

HEADER = "video,question,A,B,answer\n"
ROWS = "a.mp4,Red?,Yes,No,A\na.mp4,Big?,Yes,No,A\nb.mp4,Red?,Yes,No,A\n"


def subtitles(text):
    return f"1\n00:00:00,000 --> 00:00:09,000\n{text}\n"


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each reply depends on the whole prompt, which names the frames."""
    engine = ScriptedEngine(lambda prompt: f"A. {sum(prompt.encode())}")
    with scripted_server_thread(tmp_path_factory.mktemp("server"), engine) as served:
        yield served


@pytest.fixture
def own(tmp_path):
    (folder := tmp_path / "own").mkdir()
    for number, name in enumerate("ab"):
        clip(folder / f"{name}.mp4", 8 + number, seed=number)
        (folder / f"{name}.srt").write_text(subtitles(f"This is {name}."))
    (folder / "q.csv").write_text(HEADER + ROWS)
    return folder


@pytest.fixture
def evaluate(cli, server, own, run):
    """Gives the command's output, with the ids of the questions that it asked."""

    def call(*options, data=own / "q.csv", out=run, address=server.address, **expected):
        before = len(records(out)) if out.exists() else 0
        options = "--server", address, "--frames", 3, "--subtitles", "both", *options
        finished = cli("eval", "video-mme", data, "--out", out, *options, **expected)
        new = [each for each in records(out)[before:] if each["answer"] and not each["is_copy"]]
        finished.asked = sorted(each["id"].replace("_subtitles", "") for each in new)
        return finished

    return call


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that the client reads to hash them."""
    names, hash_file = [], uploads._hash_file

    def watched(file, size):
        names.append(file.name)
        return hash_file(file, size)

    monkeypatch.setattr(uploads, "_hash_file", watched)
    return names


def previews(run):
    return {path.name: path.read_text() for path in (run / "previews").iterdir()}


@pytest.mark.parametrize("is_old", [False, True])
def test_a_replaced_video_is_asked_about_again(evaluate, own, run, tmp_path, is_old):
    evaluate()
    if is_old:
        forget_inputs(run)
    clip(own / "b.mp4", 20, seed=7)
    finished = evaluate()
    assert finished.asked == ["with/b.mp4/b.mp4#1", "without/b.mp4/b.mp4#1"]
    assert "Asking 2 questions again: the video changed for b.mp4." in finished.stderr
    assert finished.stdout.startswith("2 questions were asked again: the video changed for b.mp4.")
    evaluate(out=tmp_path / "fresh")
    assert results(run) == results(tmp_path / "fresh")
    assert previews(run) == previews(tmp_path / "fresh")
    assert evaluate().asked == []


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("text", [subtitles("This is c."), "", None])
def test_new_subtitles_change_only_their_condition(evaluate, own, run, tmp_path, text, is_old):
    evaluate()
    if is_old:
        forget_inputs(run)
    file, times = own / "b.srt", (own / "b.srt").stat()
    file.unlink()
    if text is not None:
        file.write_text(text)
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert evaluate().asked == ["with/b.mp4/b.mp4#1"]
    evaluate(out=tmp_path / "fresh")
    assert results(run) == results(tmp_path / "fresh")


@pytest.mark.parametrize("is_old", [False, True])
def test_an_endpoints_video_is_followed_too(evaluate, own, run, is_old):
    with endpoint(lambda text: "A") as served:
        evaluate(address=served.url)
        if is_old:
            forget_inputs(run)
        (own / "a.mp4").touch()
        clip(own / "b.mp4", 9, seed=7)
        finished = evaluate(address=served.url)
    assert finished.asked == ["with/b.mp4/b.mp4#1", "without/b.mp4/b.mp4#1"]
    assert "unchecked" not in finished.stderr


def test_a_file_is_read_again_only_if_it_may_have_changed(evaluate, own, run, tmp_path, hashed):
    evaluate()
    assert sorted(hashed) == ["a.mp4", "a.srt", "b.mp4", "b.srt"]
    hashed.clear()
    moved = own.rename(tmp_path / "moved")
    assert (evaluate(data=moved / "q.csv").asked, hashed) == ([], [])
    (moved / "a.mp4").touch()
    for _ in range(2):
        assert (evaluate(data=moved / "q.csv").asked, hashed) == ([], ["a.mp4"])
    shutil.copytree(moved, own)
    assert evaluate().asked == []

    forget_inputs(run)
    hashed.clear()
    for _ in range(2):
        assert (evaluate().asked, len(hashed)) == ([], 4)


def test_packing_the_files_changes_nothing_and_a_new_member_does(evaluate, data):
    def pack():
        with zipfile.ZipFile(data / "subtitle.zip", "w") as packed:
            for path in kept.iterdir():
                packed.write(path, f"subtitle/{path.name}")

    evaluate(data=data)
    kept = (data / "subtitle").rename(data.with_name("kept"))
    pack()
    assert evaluate(data=data).asked == []
    edit(kept / "demo-1.srt", "Maria", "Marta")
    pack()
    assert evaluate(data=data).asked == [f"with/001/001-{n}" for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("rows", "asked"),
    [
        (ROWS.replace("Big?", "Small?"), ["a.mp4#2"]),
        (ROWS.replace("Big?,Yes", "Big?,Very"), ["a.mp4#2"]),
        (ROWS.replace("No,A", "No,B"), []),
        ("a.mp4,New?,Yes,No,B\n" + ROWS, ["a.mp4#1"]),
        (ROWS.partition("\n")[2], []),
        (ROWS.replace("a.mp4", "./a.mp4").replace("b.mp4", "./b.mp4"), []),
    ],
    ids=["text", "option", "key", "inserted", "removed", "renamed"],
)
def test_an_edited_table_costs_only_its_new_questions(evaluate, own, run, tmp_path, rows, asked):
    evaluate()
    (own / "q.csv").write_text(HEADER + rows)
    assert [key.rpartition("/")[2] for key in evaluate().asked] == asked * 2
    assert load(run)["throughput"]["questions"] == 6 + 2 * len(asked)
    evaluate(out=(fresh := tmp_path / "fresh"))
    assert (results(run), figures(run)) == (results(fresh), figures(fresh))
    assert load(run)["settings"] == load(fresh)["settings"]


def test_a_replaced_video_with_all_new_questions_gets_a_new_preview(evaluate, own, run, tmp_path):
    rows = "id,video,question,A,B,answer\n1,a.mp4,Red?,Yes,No,A\n{},b.mp4,Red?,Yes,No,A\n"
    (own / "q.csv").write_text(rows.format(2))
    evaluate()
    (own / "q.csv").write_text(rows.format(3))
    clip(own / "b.mp4", 20, seed=7)
    evaluate()
    evaluate(out=tmp_path / "fresh")
    assert previews(run) == previews(tmp_path / "fresh")


def test_other_questions_are_refused(evaluate, own, run):
    evaluate()
    before = results(run)
    (own / "q.csv").write_text(HEADER + "./a.mp4,Blue?,Yes,No,A\n")
    assert_refused(evaluate(ok=False), "its answers are to other questions")
    forget_inputs(run)
    (own / "q.csv").write_text(HEADER + ROWS.replace("Big?", "Small?"))
    assert_refused(evaluate(ok=False), "questions_digest was")
    assert results(run) == before


def test_a_spoilt_video_loses_its_answers_until_it_is_put_back(evaluate, own, run):
    evaluate()
    before, video = results(run), (own / "b.mp4").read_bytes()
    (own / "b.mp4").write_text("not a video")
    assert re.match(r"2 questions failed.*\n2 such as .* \(request \w+\)\n", evaluate().stdout)
    assert len(previews(run)) == 1
    (own / "b.mp4").write_bytes(video)
    assert evaluate().asked == []
    assert (results(run), len(previews(run))) == (before, 2)


def test_an_interrupted_rerun_leaves_no_old_results(cli, evaluate, own, run):
    replies = iter(["A"] * 6)
    with endpoint(lambda text: next(replies, (401, {}, {}))) as served:
        options = "--blind", "--all-subtitles"
        evaluate(*options, address=served.url)
        edit(own / "q.csv", "Big?", "Small?")
        evaluate(*options, address=served.url, ok=False)
    assert not results(run)
    assert_refused(cli("report", run, ok=False), "is not finished")


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "balls")


@pytest.fixture
def contextual(cli, table, run):
    def call(address, *options):
        return cli("eval", "contextual", table, "--out", run, "--server", address, *options)

    return call


@pytest.mark.parametrize("is_old", [False, True])
def test_a_replaced_image_changes_the_items_that_it_is_an_example_for(
    contextual, server, table, run, is_old
):
    contextual(server.address, "--shots", 1)
    shown = {each["id"] for each in records(run) if "What is in green?" in each["prompt"]}
    before = previews(run)
    assert {url("green"), url("blue")} <= shown != {each["id"] for each in records(run)}
    if is_old:
        forget_inputs(run)
    ball("pink", size=(320, 80)).save(table / "images/green.png")
    contextual(server.address, "--shots", 1)
    assert {each["id"] for each in records(run)[4:] if each["answer"]} == shown
    assert len(previews(run).items() - before.items()) == 1


def test_an_image_that_goes_missing_keeps_its_answer(contextual, server, table, run):
    contextual(server.address)
    (table / "images/red.png").unlink()
    contextual(server.address)
    assert len(records(run)) == 4
    edit(table / "items.csv", "What is in red?", "What is this?")
    assert contextual(server.address).stdout.startswith("1 questions failed")


def test_what_was_made_from_an_old_answer_or_reference_goes(cli, contextual, table, run):
    def verdict(text):
        if "no verdict" in text:
            return "Judgement: Yes"
        return "Judgement: No" if "cube" in text.lower() else "Let me see."

    with (
        endpoint(lambda text: "A cube." if "shape" in text else "A ball.") as model,
        endpoint(verdict, ["fair"]) as judge,
    ):
        marks = {url(colour): 1 for colour in ("red", "green", "blue")}
        (ratings := run.with_name("r.json")).write_text(json.dumps({"scripted": marks}))
        contextual(model.url, "--judge", judge.url, "--ratings", ratings)
        assert overall(run)["strict acceptance"] == 1
        learned = {"metric": "bleurt", "model": "m", "scores": marks | {url("black"): 1}}
        (run / "metrics.json").write_text(json.dumps([learned]))

        edit(table / "items.csv", "What is in red?", "What shape?")
        edit(table / "items.csv", "A green ball.", "A green cube.")
        finished = contextual(model.url)
        assert [text_of(each.body["messages"][0]) for each in model.asked[4:]] == ["What shape?"]
        assert "2 answers have no verdict" in finished.stdout
        assert "BLEURT (m) leaves out 2 newer answers" in finished.stdout
        assert list(load(run, "ratings.json")["scripted"]) == [url("green"), url("blue")]
        assert sum(load(run, "judgments.json")["scripted"].values()) == 2

        assert "no verdict" not in cli("judge", run, "--judge", judge.url).stdout
    assert (overall(run)["official acceptance"], len(judge.asked)) == (0.5, 8 + 2)
