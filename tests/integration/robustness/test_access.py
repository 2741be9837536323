"""Tokens, TLS, and what is kept from clients."""

import json
import os
import shutil
import ssl
from urllib.error import HTTPError

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from telecine import Client, Credentials, Message, Query, RequestError, Video
from telecine.demo.local_server import local_server
from telecine_proto import pb
from tests.support.access import TOKEN, certificate, scrape
from tests.support.media import clip
from tests.support.servers import assert_refused, serving, telecine
from tests.support.tiny_families import write_family

PLAIN = os.environ | {"TRITON_INTERPRET": "0"}


def everywhere(model, folder, *options, env=PLAIN):
    """A server that listens beyond loopback, as a container's does."""
    options = "--listen=0.0.0.0:0", "--metrics=0.0.0.0:0", f"--cache-dir={folder}/cache", *options
    return local_server(str(model), "--engine=transformers", *map(str, options), env=env)


def here(address):
    return address.replace("0.0.0.0", "127.0.0.1")


@pytest.mark.parametrize("option", ["--listen=0.0.0.0:0", "--metrics=[::]:0"])
def test_listening_beyond_loopback_needs_a_token(option):
    free = "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"
    assert_refused(telecine("serve", "any-model", *free, option), "needs a token")


def test_a_weak_token_or_half_of_tls_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    for options, cause in [
        (["--token-file", tmp_path / "empty"], "16 or more"),
        (["--tls-cert", tmp_path / "empty"], "both --tls-cert and --tls-key"),
        (["--tls-cert", tmp_path / "empty", "--tls-key", tmp_path / "empty"], "must be PEM"),
    ]:
        assert_refused(telecine("serve", "any-model", *options), cause)


def test_every_call_but_health_needs_the_token(small_model, tmp_path, capfd):
    video, env = clip(tmp_path / "clip.mp4", 4), PLAIN | {"TELECINE_TOKEN": TOKEN}
    with everywhere(small_model, tmp_path, env=env) as server:
        address = here(server.address)
        with grpc.insecure_channel(address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                ProtoReflectionDescriptorDatabase(channel).get_services()
            service = pb.DESCRIPTOR.services_by_name["InferenceService"]
            for method in service.methods:
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")
                for offered in [], [("authorization", f"Bearer {TOKEN[:-1]}")]:
                    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED") as raised:
                        list(call(iter([b""]), metadata=offered))
                    assert TOKEN[:-1] not in raised.value.details()

        question = "ask", video, "What?", "--server", address, "--max-tokens", 2
        assert_refused(telecine(*question), "needs a token: set TELECINE_TOKEN")
        assert telecine(*question, env=env).returncode == 0
        with Client(address) as client, pytest.raises(RequestError) as raised:
            list(client.evaluate([Query([Message("Hello")])]))
        assert raised.value.code == "UNAUTHENTICATED"

        assert "telecine_requests_total" in scrape(here(server.metrics_url), TOKEN)
        with pytest.raises(HTTPError, match="401"):
            scrape(here(server.metrics_url), "wrong")
        for child in psutil.Process(server.process.pid).children():
            assert TOKEN not in child.environ().values()
    assert TOKEN not in capfd.readouterr().err
    for path in (tmp_path / "cache").rglob("*"):
        assert path.stat().st_mode & 0o077 == 0 or path.parent.name == "evicted-v1"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
@pytest.mark.parametrize("mutual", [False, True])
def test_tls(small_model, tmp_path, mutual):
    authority, stranger = certificate(tmp_path, "ours"), certificate(tmp_path, "theirs")
    own, known = (certificate(tmp_path, name, authority) for name in ("server", "client"))
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    options = "--token-file", tmp_path / "token", "--tls-cert", own[0], "--tls-key", own[1]
    if mutual:
        options += "--tls-client-ca", authority[0]

    def answers(address, *files):
        with Client(address, Credentials(TOKEN, *files)) as client:
            try:
                return bool(client.ask(Video(video), "?", max_tokens=1).receipt.media)
            except RequestError:
                return False

    video = clip(tmp_path / "clip.mp4", 4)
    with everywhere(small_model, tmp_path, *options) as server:
        address = here(server.address)
        assert answers(address, authority[0], *known)
        assert answers(address, authority[0]) == (not mutual)
        assert answers(address, authority[0], *stranger) == (not mutual)
        assert not answers(address, stranger[0], *known)
        assert not answers(address.removeprefix("tls://"))
        context = ssl.create_default_context(cafile=authority[0])
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.load_cert_chain(*known)
        assert "telecine_requests_total" in scrape(here(server.metrics_url), TOKEN, context)


@pytest.mark.full
def test_a_checkpoints_code_runs_only_when_told_to(tmp_path):
    model, mark = write_family("gemma2", tmp_path / "model"), tmp_path / "it ran"
    (model / "own.py").write_text(
        f"from transformers import Gemma2Config, Gemma2ForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(Gemma2Config): model_type = 'own'\n"
        "class Model(Gemma2ForCausalLM): config_class = Config\n"
    )
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    free = "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0", f"--cache-dir={tmp_path}/cache"
    assert "--trust-remote-code" in telecine("serve", model, *free).stderr.splitlines()[-1]
    assert not mark.exists()
    env = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with serving(model, "transformers", tmp_path, "--trust-remote-code", env=env) as server:
        assert server.client.ask("Hello", max_tokens=2).receipt.generated_tokens
    assert mark.exists()
