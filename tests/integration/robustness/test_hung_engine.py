"""An engine that makes no progress fails its calls, and the server exits."""

import os

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from telecine import RequestError
from tests.support.servers import serving

PLAIN = os.environ | {"TRITON_INTERPRET": "0"}
# Once the file exists, each of the model's norms takes that many seconds, and spins meanwhile.
SLOW_NORMS = """
import os, time, torch

def forward_slowly(module, inputs):
    if "RMSNorm" in type(module).__name__ and os.path.exists({file!r}):
        end = time.monotonic() + float(open({file!r}).read())
        while time.monotonic() < end:
            time.sleep(0)

torch.nn.modules.module.register_module_forward_pre_hook(forward_slowly)
"""


def assert_gives_up(server, engine):
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(RequestError, match=f"{engine} engine has made no progress") as raised:
            server.client.ask("Hello", max_tokens=1)
        assert raised.value.code == "UNAVAILABLE"
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert server.process.wait(60) == 1


def test_a_stopped_vllm_is_noticed(tiny_model, tmp_path):
    with serving(tiny_model, "vllm", tmp_path, "--engine-timeout", 10, env=PLAIN) as server:
        assert server.client.ask("Hello", max_tokens=1).receipt.generated_tokens == 1
        children = psutil.Process(server.process.pid).children(recursive=True)
        engine = next(child for child in children if "EngineCor" in child.name())
        engine.suspend()
        assert_gives_up(server, "vllm")
        assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_step_longer_than_the_timeout_is_waited_for_and_a_spin_is_not(
    tiny_model, tmp_path, engine
):
    (site := tmp_path / "site").mkdir()
    delay = tmp_path / "delay"
    (site / "sitecustomize.py").write_text(SLOW_NORMS.format(file=str(delay)))
    env = PLAIN | {
        "PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.getenv("PYTHONPATH")])])
    }
    with serving(tiny_model, engine, tmp_path, "--engine-timeout", 10, env=env) as server:
        delay.write_text("3")  # Two layers of two norms, and a last one.
        assert server.client.ask("Hello", max_tokens=1).receipt.stage_seconds["prefill"] > 10
        delay.write_text("3600")
        assert_gives_up(server, engine)
