"""How `distgemm serve` starts, guards itself, idles, stops and fails."""

import http.client
import json
import os
import signal
import socket
import time

import pytest
import torch
from safetensors.torch import save_file

from distgemm.tools.serve.access import read_token
from distgemm.tools.serve.catalog import find_models
from distgemm.tools.serve.settings import TOKEN_VARIABLE
from tests.commands import assert_refused
from tests.ranks import run_python
from tests.serving import (
    PATIENCE,
    READY,
    Checkpoint,
    Request,
    Server,
    assert_sigterm_finishes_requests,
    cpu_seconds,
    hold_requests,
    inference,
    skip_without_the_extra,
    wait_until,
)

SMALL = ("--max-batch-rows", 4)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("weights") / "model.safetensors")


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-n 0", "--ranks (-n) must be from 1"),
        ("--max-queue 0", "--max-queue must be positive"),
        ("--timeout nan", "--timeout must be positive and finite"),
        ("--max-batch-rows 100000", "at most 65536"),
        ("--port 70000", "--port must be from 0 to 65535"),
        ("--dtype int8", "--dtype must be one of"),
        ("--device tpu", "--device must be one of cpu, cuda"),
    ],
)
def test_bad_options(checkpoint, options, cause):
    assert_refused(f"serve --weights {checkpoint.path} {options}", cause)


def test_another_count_than_the_launchers(checkpoint, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert_refused(f"serve --weights {checkpoint.path} -n 3", "the launcher started 2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no safetensors file"),
        (b"\x80\x04 a pickle, say", "is not valid safetensors"),
        ({"norm.weight": torch.ones(3), "weight": torch.ones(3, 3)}, "no 2-D tensor"),
        ({"wte.weight": torch.ones(3, 3)}, "--embeddings serves them"),
        ({"a.weight": torch.ones(3, 0)}, "'a.weight' is empty"),
        ({"a\x1b\n.weight": torch.ones(3, 2, dtype=torch.int8)}, r"'a\x1b\n.weight' is I8"),
        ({"a.weight": torch.ones(3, 2), "a.bias": torch.ones(2)}, "its weight needs [3]"),
    ],
)
def test_bad_weights(tmp_path, content, cause):
    path = tmp_path / "model.safetensors"
    if isinstance(content, dict):
        save_file(content, path)
    elif content:
        path.write_bytes(content)
    assert_refused(f"serve --weights {path} -n 2", cause)


def test_a_folder_of_files(tmp_path):
    tensors = {"a.weight": torch.ones(3, 2), "a.bias": torch.ones(3, dtype=torch.float16)}
    for key, tensor in tensors.items():
        save_file({key: tensor}, tmp_path / f"{key}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in tensors}}))
    found = find_models(tmp_path, "bfloat16", embeddings=False)
    assert found == ([(0, "a", 2, 3, torch.bfloat16, torch.bfloat16)], [])
    index.write_text("{}")
    assert_refused(f"serve --weights {tmp_path}", "no valid weight_map")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "bert", "albert", "t5", "opt"])
def test_embedding_tables_are_served_only_on_request(tmp_path, kind):
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    modules = {name: type(each) for name, each in model.named_modules() if hasattr(each, "weight")}
    modules |= {"lm_head": torch.nn.Linear, "embed_out": torch.nn.Linear}
    save_file({f"{name}.weight": torch.ones(1, 1) for name in modules}, path := tmp_path / "file")
    expected = {name for name, each in modules.items() if issubclass(each, torch.nn.Embedding)}
    models, tables = find_models(path, None, embeddings=False)
    assert set(tables) == expected == modules.keys() - {model.name for model in models}
    assert len(find_models(path, None, embeddings=True)[0]) == len(modules)


def test_bad_addresses_and_tokens(checkpoint, tmp_path, monkeypatch):
    skip_without_the_extra()
    serve, file = f"serve --weights {checkpoint.path} -n 2", tmp_path / "token"
    for host in ("0.0.0.0", "::"):
        assert_refused(f"{serve} --host {host}", "needs a bearer token")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(f"{serve} --port {taken.getsockname()[1]}", "Address already in use")
    assert_refused(f"{serve} --token-file {file}", "cannot read --token-file")
    file.write_text("two words\n")
    assert_refused(f"{serve} --token-file {file}", "and no spaces")
    monkeypatch.setenv(TOKEN_VARIABLE, "")
    assert_refused(f"{serve} --host 0.0.0.0", f"{TOKEN_VARIABLE} must hold a token")


def test_a_token_file_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "other")
    (tmp_path / "token").write_text("sesame\n")
    token = read_token(tmp_path / "token")
    assert token.admits("bearer sesame")
    assert not token.admits("Bearer other")


def test_the_command_imports_little_until_it_runs():
    heavy = {"torch", "aiohttp", "rich", "jinja2", "transformers", "charset_normalizer"}
    program = f"import sys, distgemm.tools.cli; print({heavy} & set(sys.modules))"
    assert run_python(["-c", program]).stdout == "set()\n"


@pytest.fixture(scope="module")
def lone_rank(checkpoint):
    options = "--host", "0.0.0.0", "--dtype", "fp32", "--client-timeout", 2
    with Server(checkpoint.path, *options, token="sesame") as server:
        yield server
        server.process.send_signal(signal.SIGINT)
        server.assert_ends_well()


def test_one_rank_serves_in_the_dtype_asked_for(lone_rank, checkpoint):
    assert "on 1 rank " in lone_rank.announcement
    x = checkpoint.input_for("up", 9).float()
    lone_rank.ask(inference("up", x)).assert_output(checkpoint.expected("up", x))


@pytest.mark.parametrize("offered", ["", "Bearer", "Bearer sesam", "Basic sesame", "Bearer \xff"])
def test_only_health_needs_no_token(lone_rank, checkpoint, offered):
    def ask(request):
        return lone_rank.ask(request._replace(headers={"Authorization": offered}))

    infer = inference("single", checkpoint.input_for("single", 1), binary=False)
    for request in (
        infer,
        *map(Request, ["/v2", "/v2/models", "/metrics", "/v2/models/up", "/v2/models/none"]),
    ):
        reply = ask(request)
        reply.assert_refused(401, "Authorization: Bearer")
        assert reply.headers["WWW-Authenticate"] == "Bearer"
    assert ask(READY).status == 200


def test_slow_clients_lose_their_places(lone_rank, checkpoint):
    request = inference("wide", checkpoint.input_for("wide", 2048))  # more than sockets hold
    never_sends, never_reads = lone_rank.client(), lone_rank.client()
    never_sends.begin_upload(request)
    never_reads.send(request)
    never_sends.reply().assert_refused(408, "within 2 s")
    wait_until(lambda: lone_rank.metric("request_seconds_count", model="wide") == 1)
    assert lone_rank.metric("queued_requests") == 0
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        never_reads.reply()


@pytest.mark.parametrize("before", [b"", b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"])
def test_a_client_that_stalls_in_its_headers_is_disconnected(lone_rank, before):
    with socket.create_connection(("127.0.0.1", lone_rank.port), PATIENCE) as connection:
        connection.sendall(before + b"GET /v2/health/live HTTP/1.1\r\nHo")
        with connection.makefile("rb") as replies:
            assert replies.read().count(b"200 OK") == bool(before)


def test_health_is_answered_while_large_json_is_converted(lone_rank, checkpoint):
    x = checkpoint.input_for("single", 60_000)
    request, expected = inference("single", x, binary=False), checkpoint.expected("single", x)
    before = lone_rank.processes().keys()
    lone_rank.ask(request).assert_output(expected)
    (converter,) = lone_rank.processes().keys() - before
    os.kill(converter, signal.SIGSTOP)
    waiting = lone_rank.client().send(request)
    lone_rank.wait_for_queue(1)
    assert lone_rank.ask(Request("/v2/health/live")).status == 200
    lone_rank.ask(inference("single", x[:2], binary=False)).assert_output(expected[:2])
    os.kill(converter, signal.SIGCONT)
    waiting.reply().assert_output(expected)
    wide = inference("single", x, binary=False, tensor={"shape": [10**7, 7]})
    lone_rank.ask(wide).assert_refused(413, "ask for binary")


def test_a_full_queue_and_then_sigterm_under_torchrun(checkpoint):
    with Server(checkpoint.path, "--max-queue", 3, *SMALL, launcher="torch") as server:
        request = inference("up", x := checkpoint.input_for("up", 1))
        uploads = [server.client().begin_upload(request) for _ in range(3)]
        server.wait_for_queue(3)
        server.ask(request).assert_refused(429, "limit of 3 requests")
        for client in uploads:
            client.finish_upload().reply().assert_output(checkpoint.expected("up", x))
        server.wait_for_queue(0)
        assert_sigterm_finishes_requests(server, checkpoint)
        server.wait()


@pytest.mark.parametrize(("launcher", "lost"), [(None, 1), ("mpi", 0)])
def test_a_lost_rank_fails_requests_in_flight(checkpoint, launcher, lost):
    with Server(checkpoint.path, "-n", 2, *SMALL, launcher=launcher) as server:
        x = checkpoint.input_for("half", 3)
        server.ask(inference("half", x)).assert_output(checkpoint.expected("half", x))
        _, clients, _ = hold_requests(server, checkpoint)
        os.kill(server.rank(lost), signal.SIGKILL)
        for client in clients:
            client.reply().assert_refused(503, "the server has failed")
        status, errors = server.wait()
        assert status != 0
        assert "distgemm: stopped serving" in errors
        assert "Refusal" not in errors


def test_idle_ranks_outlast_the_timeout_and_notice_a_silent_one(checkpoint):
    timeout = 3
    with Server(checkpoint.path, "--timeout", timeout, *SMALL, launcher="mpi") as server:
        before = {pid: cpu_seconds(pid) for pid in server.processes()}
        time.sleep(timeout + 0.5)
        used = [cpu_seconds(pid) - seconds for pid, seconds in before.items()]
        assert max(used) < timeout / 4  # load can only lower this
        x = checkpoint.input_for("up", 2)
        server.ask(inference("up", x)).assert_output(checkpoint.expected("up", x))
        server.freeze(1)  # which, unlike an exit, no launcher notices
        status, errors = server.wait()
        assert status != 0
        assert "rank 1 did not arrive" in errors
