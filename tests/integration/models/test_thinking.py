"""Room to think by default, and benchmarks on a model that always thinks."""

import pytest

from tests.support.evals import records
from tests.support.media import ball, clip
from tests.support.plans import adapter_of, builder_of, draft_of
from tests.support.servers import assert_refused, serving

CONTEXT = 600


@pytest.fixture(scope="module")
def thinker(checkpoint, tmp_path_factory):
    model, folder = checkpoint("qwen3_vl_thinking"), tmp_path_factory.mktemp("thinker")
    with serving(model, "transformers", folder, "--max-model-len", CONTEXT) as server:
        yield server


@pytest.fixture
def table(tmp_path):
    """ConTextual, with one item."""
    (tmp_path / "images").mkdir()
    ball("red").save(tmp_path / "images" / "ball.png")
    (path := tmp_path / "items.csv").write_text(
        "image_url,instruction,response,category\nhttp://127.0.0.1:1/ball.png,What?,A ball,time\n"
    )
    return path


@pytest.mark.parametrize(
    ("source", "name", "given", "limit"),
    [
        ("checkpoint", "qwen3_5", {}, 8192),
        ("checkpoint", "qwen3_5", {"thinking": False}, 256),
        ("checkpoint", "qwen3_5", {"max_tokens": 9}, 9),
        ("checkpoint", "qwen3_vl", {}, 256),
        ("published", "qwen3_vl", {}, 256),
        ("published", "qwen3_vl_thinking", {}, 8192),
        ("published", "qwen3_5", {}, 256),
        ("published", "qwen3_5", {"thinking": True}, 8192),
        ("published", "qwen3_6", {}, 8192),
    ],
)
def test_the_default_limit_is_higher_where_the_model_thinks(request, source, name, given, limit):
    model = adapter_of(request.getfixturevalue(source)(name))
    draft = draft_of(model, [("user", ["Why?"])], **given)
    assert builder_of(model).max_tokens(draft) == limit


def test_ask_thinks_on_past_256_tokens_and_says_when_it_is_cut_short(thinker, cli, tmp_path):
    growth = thinker.watch()
    video = clip(tmp_path / "clip.mp4", 4)
    run = cli("ask", video, "Why?", "--server", thinker.address, ok=False)
    prompt, generated = (growth("telecine_tokens_total", kind=k) for k in ("prompt", "generated"))
    assert generated == CONTEXT - prompt > 256
    assert run.stdout == ""
    assert run.stderr.startswith("thinking: ")
    assert "still thinking" in run.stderr.splitlines()[-1]


def test_video_mme_stops_at_once_and_then_runs_with_thinking(thinker, cli, data, run):
    command = "eval", "video-mme", data, "--out", run, "--server", thinker.address, "--frames", 2
    command += "--max-pixels", 4096, "--max-tokens", 2
    for more in [], ["--choices"]:
        assert_refused(cli(*command, *more, ok=False), "--thinking")
        assert not run.exists()
    cli(*command, "--thinking")
    assert {record["answer"]["finish_reason"] for record in records(run)} == {"length"}


def test_contextual_stops_at_once(thinker, cli, table, run):
    command = "eval", "contextual", table, "--out", run, "--server", thinker.address
    for more, cause in [
        ([], "--thinking"),
        (["--thinking", "--judge", thinker.address], "--judge"),
        (["--thinking", "--baseline", "layout-ocr-caption"], "--captioner"),
    ]:
        assert_refused(cli(*command, *more, ok=False), cause)
        assert not run.exists()


def test_a_model_that_cannot_think_stops_a_run_that_asks_it_to(tiny_server, cli, data, run):
    command = "eval", "video-mme", data, "--out", run, "--server", tiny_server.address
    assert_refused(cli(*command, "--thinking", ok=False), "leave out --thinking")
