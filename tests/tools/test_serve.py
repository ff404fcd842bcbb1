"""What clients get from `distgemm serve`. One server of three CPU ranks answers most of these."""

import gzip
import os
import signal
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ranks import ROOT, run_python
from tests.serving import (
    DATATYPES,
    JSON_LENGTH,
    ODD_NAME,
    PATIENCE,
    Checkpoint,
    Request,
    Server,
    assert_sigterm_finishes_requests,
    inference,
    integers,
    raw_bytes,
    resident_bytes,
    skip_without_the_extra,
)

MIB = 1 << 20
BATCH_ROWS = 48
OPTIONS = ("--max-body-mib", 1, "--max-batch-rows", BATCH_ROWS)

X = integers(0, 2, 7)  # for the model "single"
GOOD = inference("single", X)


def as_json(**changes):
    return inference("single", X, binary=False, **changes)


def with_data(text):
    """Thirteen good numbers, and this."""
    request = as_json(tensor={"data": [0] * 13 + ["?"]})
    return request._replace(body=request.body.replace(b'"?"', text))


def with_headers(request, headers):
    return request._replace(headers=request.headers | headers)


def encoded(encoding, body):
    return with_headers(GOOD._replace(body=body), {"Content-Encoding": encoding})


def output_with(**parameters):
    return as_json(outputs=[{"name": "output", "parameters": parameters}])


MALFORMED = {
    "model": (inference("<nobody>", X), 404, "no model '<nobody>', only ["),
    "1-D weight": (inference("norm", X), 404, "no model 'norm'"),
    "version": (GOOD._replace(path="/v2/models/single/versions/2/infer"), 404, "only '1'"),
    "path": (Request("/v1/models"), 404, "/v2/models/NAME"),
    "method": (Request(GOOD.path), 405, "must be POST"),
    "empty": (Request(GOOD.path, b""), 400, "must be JSON"),
    "not text": (Request(GOOD.path, b"\x80\x04\xff"), 400, "must be JSON"),
    "deep": (Request(GOOD.path, b"[" * 50_000), 400, "must be JSON"),
    "no object": (Request(GOOD.path, b"[1]"), 400, "must be a JSON object"),
    "id": (as_json(id=7), 400, "id must be a string"),
    "no inputs": (as_json(inputs=[]), 400, "list of one tensor, named 'input'"),
    "input name": (as_json(tensor={"name": "x" * 9999}), 400, "must be named 'input'"),
    "output name": (as_json(outputs=[{"name": "y"}]), 400, "must be named 'output'"),
    "datatype": (inference("single", X.half()), 400, "must be FP32, not 'FP16'"),
    "width": (inference("single", X[:, :6].contiguous()), 400, "[rows, 7], not [2, 6]"),
    "3-D": (inference("single", X[None]), 400, "shape must be [rows, 7]"),
    "negative rows": (as_json(tensor={"shape": [-1, 7]}), 400, "shape must be"),
    "boolean rows": (as_json(tensor={"shape": [True, 7]}), 400, "shape must be"),
    "countless rows": (as_json(tensor={"shape": [10**4000, 7]}), 413, "limit of 1048576 bytes"),
    "few numbers": (as_json(tensor={"data": [1, 2]}), 400, "must be 14 numbers"),
    "ragged": (as_json(tensor={"data": [[0] * 6, [0] * 8]}), 400, "in rows of 7"),
    "no list": (as_json(tensor={"data": "1234"}), 400, "list of numbers"),
    "string": (with_data(b'"1"'), 400, "must be 14 numbers"),
    "null": (with_data(b"null"), 400, "must be 14 numbers"),
    "NaN": (with_data(b"NaN"), 400, "JSON cannot hold NaN"),
    "big float": (with_data(b"1e39"), 400, "range of FP32"),
    "big integer": (with_data(b"9" * 400), 400, "range of FP32"),
    "parameters": (as_json(parameters=[]), 400, "parameters must be an object"),
    "binary_data": (output_with(binary_data="yes"), 400, "must be booleans"),
    "classes": (output_with(classification=3), 400, "classification is not supported"),
    "shared memory": (output_with(shared_memory_region="r"), 400, "region is not supported"),
    "no data": (inference("single", X, tensor={"parameters": {}}), 400, "either data or"),
    "data twice": (inference("single", X, tensor={"data": [0] * 14}), 400, "either data or"),
    "binary size": (inference("single", X, tensor={"shape": [3, 7]}), 400, "must be 84"),
    "short data": (GOOD._replace(body=GOOD.body[:-1]), 400, "56 bytes of binary data"),
    "long data": (GOOD._replace(body=GOOD.body + b"\0"), 400, "56 bytes of binary data"),
    "no JSON length": (GOOD._replace(headers={}), 400, JSON_LENGTH),
    "bad JSON length": (with_headers(GOOD, {JSON_LENGTH: "ten"}), 400, "must be a number"),
    "long JSON length": (with_headers(GOOD, {JSON_LENGTH: "9999"}), 400, "must be a number"),
    "encoding": (encoded("br", GOOD.body), 415, "gzip or deflate"),
    "not gzip": (encoded("gzip", GOOD.body), 400, "valid gzip"),
    "cut gzip": (encoded("gzip", gzip.compress(GOOD.body)[:-4]), 400, "one whole gzip"),
    "inflated": (encoded("deflate", zlib.compress(bytes(MIB + 1))), 413, "decompressed body"),
    "wide output": (inference("wide", torch.ones(65, 1)), 413, "output of shape [65, 4096]"),
    "wide JSON": (inference("wide", torch.ones(11, 1), binary=False), 413, "ask for binary"),
    "infinite output": (as_json(tensor={"data": [3e38] * 14}), 422, "ask for binary"),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("weights") / "model.safetensors")


@pytest.fixture(scope="module")
def server(checkpoint):
    with Server(checkpoint.path, "-n", 3, *OPTIONS) as server:
        yield server


def check_plain_http(server, checkpoint):
    for name in checkpoint.names:
        for rows in (0, 1, 3, BATCH_ROWS + 5):
            for binary in (True, False) if name != "wide" else (True,):
                x = checkpoint.input_for(name, rows, seed=rows)
                reply = server.ask(inference(name, x, binary=binary))
                reply.assert_output(checkpoint.expected(name, x))
    inputs = [checkpoint.input_for("up", 1 + seed % 5, seed) for seed in range(32)]
    clients = [server.client().send(inference("up", x)) for x in inputs]
    for client, x in zip(clients, inputs, strict=True):
        client.reply().assert_output(checkpoint.expected("up", x))


def test_plain_http_on_cpu_ranks(server, checkpoint):
    assert "6 models on 3 ranks with the cpu backend at http://127.0.0.1:" in server.announcement
    check_plain_http(server, checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
def test_plain_http_on_gpu_ranks(checkpoint, ranks):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with Server(checkpoint.path, "-n", ranks, *OPTIONS, gpus=True) as server:
        assert "with the hopper backend" in server.announcement
        check_plain_http(server, checkpoint)
        server.process.terminate()
        server.assert_ends_well()


@pytest.fixture
def triton():
    return pytest.importorskip("tritonclient.http", reason="needs tritonclient[http]")


@pytest.fixture
def triton_client(triton, server):
    url = f"127.0.0.1:{server.port}"
    with triton.InferenceServerClient(url, network_timeout=PATIENCE) as client:
        yield client


def triton_input(triton, x, binary=True):
    import numpy as np
    from tritonclient.utils import triton_to_np_dtype

    datatype = DATATYPES[x.dtype]
    array = np.frombuffer(raw_bytes(x), triton_to_np_dtype(datatype)).reshape(x.shape)
    return triton.InferInput("input", list(x.shape), datatype).set_data_from_numpy(array, binary)


def test_tritonclient_reads_health_and_metadata(triton_client, checkpoint):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert all(map(triton_client.is_model_ready, checkpoint.names))
    assert triton_client.is_model_ready("up", "1")
    assert not triton_client.is_model_ready("up", "2")
    assert not triton_client.is_model_ready("norm")
    about = triton_client.get_server_metadata()
    assert (about["name"], about["extensions"]) == ("distgemm", ["binary_tensor_data"])
    assert triton_client.get_model_metadata(ODD_NAME)["name"] == ODD_NAME
    metadata = triton_client.get_model_metadata("up")
    assert metadata["inputs"] == [{"name": "input", "datatype": "BF16", "shape": [-1, 64]}]
    assert metadata["outputs"] == [{"name": "output", "datatype": "BF16", "shape": [-1, 200]}]


def test_the_models_can_be_listed(server, triton_client, checkpoint):
    names = sorted(checkpoint.names)
    assert server.ask(Request("/v2/models")).message == {"models": names}
    listed = [{"name": name, "version": "1", "state": "READY"} for name in names]
    assert triton_client.get_model_repository_index() == listed


@pytest.mark.parametrize("binary_output", [True, False, None])
@pytest.mark.parametrize(
    ("name", "binary_input"),  # tritonclient sends BF16 only as binary data
    [("up", True), ("half", True), ("half", False), (ODD_NAME, True), (ODD_NAME, False)],
)
def test_tritonclient_infers(triton, triton_client, checkpoint, name, binary_input, binary_output):
    x = checkpoint.input_for(name, 5)
    outputs = [triton.InferRequestedOutput("output", binary_output)] * (binary_output is not None)
    result = triton_client.infer(name, [triton_input(triton, x, binary_input)], outputs=outputs)
    assert result.as_numpy("output").tolist() == checkpoint.expected(name, x).tolist()
    assert ("data" in result.get_output("output")) == (binary_output is False)


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_tritonclient_with_every_option(triton, triton_client, checkpoint, compression):
    result = triton_client.infer(
        "single",
        [triton_input(triton, X)],
        model_version="1",
        request_id="número 7",
        priority=2,
        timeout=10**9,
        parameters={"trace": "on"},
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.as_numpy("output").tolist() == checkpoint.expected("single", X).tolist()
    assert result.get_response()["id"] == "número 7"


def test_tritonclient_shows_a_refusal(triton, triton_client):
    with pytest.raises(triton.InferenceServerException, match=r"400.*datatype must be BF16"):
        triton_client.infer("up", [triton_input(triton, X)])


@pytest.mark.parametrize("case", MALFORMED)
def test_a_bad_request_is_told_what_was_expected(server, case):
    request, status, cause = MALFORMED[case]
    batches = server.metric("batch_rows_count")
    reply = server.ask(request)
    reply.assert_refused(status, cause)
    assert len(reply.body) < 400
    assert server.metric("batch_rows_count") == batches + (case == "infinite output")


def test_json_may_be_nested_and_is_rounded_to_the_datatype(server, checkpoint):
    x = checkpoint.input_for("up", 3)
    nearly = (x.float() * 1.001).tolist()
    reply = server.ask(inference("up", x, binary=False, tensor={"data": nearly}))
    reply.assert_output(checkpoint.expected("up", x))


def test_nan_travels_as_binary_data_and_stays_in_its_row(server, checkpoint):
    reply = server.ask(inference("single", torch.full((4, 7), torch.nan)))
    assert torch.frombuffer(bytearray(reply.body[-160:]), dtype=torch.float32).isnan().all()
    x = checkpoint.input_for("single", 3)  # its padding is what that request left behind
    server.ask(inference("single", x)).assert_output(checkpoint.expected("single", x))


def test_the_size_limit_is_exact(server, checkpoint):
    request = as_json()
    largest = request.body.ljust(MIB)
    for body in (largest, iter([largest])):  # an iterator goes in chunks, with no length ahead
        server.ask(request._replace(body=body)).assert_output(checkpoint.expected("single", X))
    for body in (largest + b" ", iter([largest, b" "])):
        server.ask(request._replace(body=body)).assert_refused(413, f"limit of {MIB} bytes")
    x = checkpoint.input_for("wide", MIB // (4 * 4096))
    server.ask(inference("wide", x)).assert_output(checkpoint.expected("wide", x))


def test_a_client_that_waits_for_permission_gets_it(server):
    head = f"POST {GOOD.path} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: "
    for length, status in ((10, b"100"), (MIB + 1, b"413")):
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
            connection.sendall(f"{head}{length}\r\n\r\n".encode())
            assert connection.recv(100).split()[1] == status


def test_broken_clients_leave_nothing_behind(server, checkpoint):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(b"\x16\x03\x01 no HTTP\r\n\r\n")
        assert connection.recv(100).split()[1] == b"400"
    frozen = server.freeze(2)
    try:
        quitters = server.client().begin_upload(GOOD), server.client().send(GOOD)
        server.wait_for_queue(2)
        for client in quitters:
            client.connection.close()
    finally:
        os.kill(frozen, signal.SIGCONT)
    server.wait_for_queue(0)
    server.ask(GOOD).assert_output(checkpoint.expected("single", X))


def test_waiting_requests_share_a_batch(server, checkpoint):
    inputs = [checkpoint.input_for("half", 2, seed) for seed in range(20)]
    counts = ["batch_rows_count", "batch_rows_sum", "flops_total", "request_seconds_count"]
    before = [server.metric(name, model="half") for name in counts]
    frozen = server.freeze(1)
    try:
        blocker = server.client().send(GOOD)
        server.wait_for_queue(1)
        clients = [server.client().send(inference("half", x)) for x in inputs]
        server.wait_for_queue(21)
    finally:
        os.kill(frozen, signal.SIGCONT)
    blocker.reply().assert_output(checkpoint.expected("single", X))
    for client, x in zip(clients, inputs, strict=True):
        client.reply().assert_output(checkpoint.expected("half", x))
    after = [server.metric(name, model="half") for name in counts]
    assert [new - old for new, old in zip(after, before, strict=True)] == [1, 40, 80 * 37 * 24, 20]
    assert server.metric("tflops", model="half") > 0


def test_only_the_checkpoint_names_metrics(server, checkpoint):
    unknown = server.metric("requests_total", model="", code="404")
    for name in ("a", 'b"} 1\nforged{x="', ODD_NAME):
        server.ask(inference(name, X))
    assert server.metric("requests_total", model="", code="404") == unknown + 2
    assert server.metric("requests_total", model=ODD_NAME, code="200") >= 1
    assert {sample.labels.get("model", "") for sample in server.samples()} <= {
        "",
        *checkpoint.names,
    }


def test_ten_thousand_requests_from_32_clients(server, checkpoint):
    bad, names = list(MALFORMED.values()), ("up", "half")
    inputs = {name: checkpoint.input_for(name, 40_000) for name in names}
    outputs = {name: checkpoint.expected(name, x) for name, x in inputs.items()}

    def converse(numbers):
        client = server.client()
        for number in numbers:
            if number % 5 == 0:
                request, status, cause = bad[number // 5 % len(bad)]
                client.send(request).reply().assert_refused(status, cause)
                continue
            name, own = names[number // 64 % 2], slice(4 * number, 4 * number + 1 + number % 3)
            request = inference(name, inputs[name][own], binary=number % 7 > 0, id=str(number))
            reply = client.send(request).reply()
            reply.assert_output(outputs[name][own])
            assert reply.message["id"] == str(number)
        return len(numbers)

    def memory_after(numbers):
        with ThreadPoolExecutor(32) as pool:
            assert sum(pool.map(converse, [numbers[i::32] for i in range(32)])) == len(numbers)
        return [resident_bytes(pid) for pid in (server.front(), *map(server.rank, range(3)))]

    early, late = memory_after(range(2000)), memory_after(range(2000, 10_000))
    growth = [after - before for before, after in zip(early, late, strict=True)]
    print(f"resident bytes of the front and the ranks: {early}, and then {growth} more")
    assert max(growth) < 3 * MIB


def test_sigterm_finishes_accepted_requests(server, checkpoint):
    """This ends the shared server, so it comes after the other tests that use it."""
    assert_sigterm_finishes_requests(server, checkpoint)
    server.assert_ends_well()


def test_the_benchmark_runs():
    skip_without_the_extra()
    options = ["--n=96", "--k=64", "--clients=3", "--seconds=0.1", "--rounds=1"]
    job = run_python([ROOT / "benchmarks" / "serve_throughput.py", *options])
    assert job.returncode == 0, job.stdout + job.stderr
    assert "3 clients get" in job.stdout
