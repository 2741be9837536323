import json
import re

import pytest

from tests.support.evals import endpoint
from tests.support.servers import assert_refused


@pytest.fixture
def answered(cli, made, tmp_path):
    def call(name, reply, *options):
        run = tmp_path / name
        with endpoint(reply) as served:
            cli("eval", "video-mme", made, "--out", run, "--server", served.url, *options)
        return run

    return call


def test_compare_finds_what_flipped(cli, answered):
    first = answered("first", lambda text: "A", "--blind")
    second = answered(
        "second", lambda t: "B" if "color" in t else "A", "--blind", "--max-tokens", 5
    )
    compared = json.loads(cli("compare", first, second, "--json").stdout)
    assert compared["differences"] == {"max_tokens": ["16", "5"]}
    found = compared["conditions"]["without_subtitles"]
    assert (found["gained"], found["lost"]) == (["002-1"], ["001-1"])
    assert (found["difference"]["value"], found["difference"]["p_value"]) == (0, 1)
    assert re.search(
        r"Lost.*001-1 +What color is the ball\? +A +A +B",
        cli("compare", first, second).stdout,
        re.DOTALL,
    )

    part = answered("part", lambda text: "A", "--blind", "--duration", "long")
    assert "only 3 of its 12 questions are in both" in cli("compare", first, part).stdout
    other = answered("other", lambda text: "A", "--blind", "--duration", "short")
    assert_refused(cli("compare", part, other, ok=False), "no question in common")
    assert_refused(cli("compare", first, second, "--condition", "x", ok=False), "without_subtitles")
    assert_refused(cli("compare", first, first.parent, ok=False), "is not a run")
    (first / "results.without_subtitles.json").unlink()
    assert_refused(cli("compare", first, second, ok=False), "is not finished")
