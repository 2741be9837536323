import json

import pytest

from tests.support.model_sizes import write_config
from tests.support.servers import assert_refused, telecine


def test_it_plans_from_the_config_alone(tmp_path):
    run = telecine("doctor", write_config("Qwen3-VL-8B", tmp_path), "--gpu-gb", 24, "--json")
    memory = json.loads(run.stdout)["memory"]
    assert memory["ok"]
    assert 16000 <= memory["max_model_len"] < 32768
    assert "weights 16.3" in memory["detail"]
    assert run.stderr == ""


def test_it_says_what_would_fit(tmp_path):
    from telecine_server.doctor import examine_memory

    ok, detail, tokens = examine_memory(str(write_config("Qwen3-VL-32B", tmp_path)), 24)
    assert (ok, tokens) == (False, 0)
    assert "--tensor-parallel 4" in detail


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu-gb", "24"], "needs a MODEL"),
        (["{folder}", "--gpu-gb", "nan"], "must be from 1"),
        (["{folder}", "--gpu-gb", "24"], "has no config.json"),
    ],
)
def test_a_mistake_is_refused(tmp_path, arguments, cause):
    assert_refused(telecine("doctor", *(each.format(folder=tmp_path) for each in arguments)), cause)
