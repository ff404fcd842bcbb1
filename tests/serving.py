"""Starts `distgemm serve` for tests, and talks to it with the standard library."""

import contextlib
import http.client
import json
import os
import re
import secrets
import signal
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from distgemm.tools.serve.settings import TOKEN_VARIABLE
from tests.ranks import start_python

PATIENCE = 120  # seconds, for what should happen at once
JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}
ODD_NAME = 'blocks/0 "é"\\{x}\n<b>'

_MARK = "DISTGEMM_TEST_SERVER"
_RANK_VARIABLES = (b"RANK", b"PMI_RANK", b"OMPI_COMM_WORLD_RANK")


def integers(seed, *shape, dtype=torch.float32):
    """Their sums are exact in fp32, so a right answer is right to the last bit."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, shape, generator=generator).to(dtype)


class Checkpoint:
    """A safetensors file, and what its models should answer."""

    def __init__(self, path):
        self.path = path
        self.tensors = {
            "up.weight": integers(1, 200, 64, dtype=torch.bfloat16),
            "up.bias": integers(2, 200, dtype=torch.bfloat16),
            "half.weight": integers(3, 37, 24, dtype=torch.float16),
            "half.bias": integers(4, 37) + 2**-12,  # which fp16 would round
            "single.weight": integers(5, 10, 7),
            "narrow.weight": integers(6, 1, 16, dtype=torch.bfloat16),  # leaves ranks empty
            "narrow.bias": integers(7, 1, dtype=torch.bfloat16),
            "wide.weight": integers(8, 4096, 1),
            f"{ODD_NAME}.weight": integers(9, 10, 7),
            "norm.weight": integers(10, 64),
            "positions": torch.arange(6).view(2, 3),
        }
        self.names = ["up", "half", "single", "narrow", "wide", ODD_NAME]
        save_file(self.tensors, path)

    def input_for(self, name, rows, seed=0):
        weight = self.tensors[f"{name}.weight"]
        return integers(100 + seed, rows, weight.shape[1], dtype=weight.dtype)

    def expected(self, name, x):
        product = x.float() @ self.tensors[f"{name}.weight"].float().T
        return (product + self.tensors.get(f"{name}.bias", 0)).to(x.dtype)


def raw_bytes(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


class Request(NamedTuple):
    path: str
    body: bytes | None = None
    headers: dict = {}  # noqa: RUF012

    @property
    def method(self):
        return "GET" if self.body is None else "POST"


READY = Request("/v2/health/ready")


def inference(name, x, *, binary=True, tensor=None, **fields):
    """`tensor` and `fields` replace parts of the input and of the request."""
    described = {"name": "input", "shape": list(x.shape), "datatype": DATATYPES[x.dtype]}
    data = raw_bytes(x) if binary else b""
    if binary:
        described["parameters"] = {"binary_data_size": len(data)}
    else:
        described["data"] = x.flatten().tolist()
    message = {"inputs": [described | (tensor or {})], "parameters": {"binary_data_output": binary}}
    head = json.dumps(message | fields).encode()
    path = f"/v2/models/{urllib.parse.quote(name)}/infer"
    return Request(path, head + data, {JSON_LENGTH: str(len(head))} if binary else {})


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def message(self):
        return json.loads(self.body[: int(self.headers.get(JSON_LENGTH, len(self.body)))])

    def assert_output(self, expected):
        assert self.status == 200, self.body
        (output,) = self.message["outputs"]
        described = output["name"], output["datatype"], output["shape"]
        assert described == ("output", DATATYPES[expected.dtype], list(expected.shape))
        if JSON_LENGTH in self.headers:
            data = bytearray(self.body[int(self.headers[JSON_LENGTH]) :])
            assert output["parameters"] == {"binary_data_size": len(data)}
            values = torch.frombuffer(data, dtype=expected.dtype).tolist() if data else []
        else:
            values = output["data"]
        assert values == expected.flatten().tolist()

    def assert_refused(self, status, cause):
        assert self.status == status, self.body
        assert cause in self.message["error"]


class Client:
    """One connection."""

    def __init__(self, port, headers):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        self._headers = headers

    def send(self, request):
        headers = self._headers | request.headers
        self.connection.request(request.method, request.path, request.body, headers)
        return self

    def begin_upload(self, request):
        """Sends all but the body's last byte."""
        headers = request.headers | {"Content-Length": str(len(request.body))}
        self._last_byte = request.body[-1:]
        return self.send(Request(request.path, request.body[:-1], headers))

    def finish_upload(self):
        self.connection.send(self._last_byte)
        return self

    def reply(self):
        response = self.connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def skip_without_the_extra():
    for module in ("aiohttp", "prometheus_client"):
        pytest.importorskip(module, reason=f"distgemm serve needs {module}")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class Server:
    """A running `distgemm serve`. With a `launcher`, that starts two ranks of it."""

    def __init__(self, weights, *options, launcher=None, token=None, gpus=False):
        skip_without_the_extra()
        arguments = ["-m", "distgemm", "serve", "--weights", weights, "--port", 0, *options]
        if launcher:
            arguments = ["-m", "distgemm", "run", "--launcher", launcher, "-n", 2, *arguments]
        self._mark, self._gpus, self._clients = secrets.token_hex(8), gpus, []
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        environment = {_MARK: self._mark} | ({TOKEN_VARIABLE: token} if token else {})
        # Or glibc would keep each thread's freed buffers, which would look like a leak.
        environment["MALLOC_MMAP_THRESHOLD_"] = 128 << 10
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv(TOKEN_VARIABLE, raising=False)
            self.process = start_python(arguments, environment=environment, gpus=gpus)
        self._reader = ThreadPoolExecutor(1)
        self._errors = self._reader.submit(self.process.stderr.read)

    def __enter__(self):
        try:
            lines = (line for line in self.process.stdout if line.startswith("serving "))
            self.announcement = next(lines, None)
            assert self.announcement, self._errors.result(PATIENCE)
        except BaseException:
            self.__exit__()
            raise
        self.port = int(re.search(r":(\d+)/?$", self.announcement)[1])
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.connection.close()
        self._signal_all(signal.SIGCONT)
        self.process.terminate()
        try:
            self.wait()
        finally:
            if not self._gpus:  # killing a client of MPS can hang the GPU
                self._signal_all(signal.SIGKILL)
            self._reader.shutdown(wait=False)
            self.process.stdout.close()

    def _signal_all(self, number):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self):
        """The exit status and standard error, once no process is left."""
        status = self.process.wait(PATIENCE)
        wait_until(lambda: not self.processes())
        return status, self._errors.result(PATIENCE)

    def assert_ends_well(self):
        status, errors = self.wait()
        assert status == 0, errors
        assert "Traceback" not in errors

    def client(self):
        self._clients.append(Client(self.port, self._headers))
        return self._clients[-1]

    def ask(self, request):
        client = Client(self.port, self._headers)
        with contextlib.closing(client.connection):
            return client.send(request).reply()

    def samples(self):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.ask(Request("/metrics")).body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        named = (sample for sample in self.samples() if sample.name == f"distgemm_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def wait_for_queue(self, length):
        wait_until(lambda: self.metric("queued_requests") == length)

    def processes(self):
        """The environment of each living process that this server has started, by its id."""
        found = {}
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"{_MARK}={self._mark}".encode() in (content := file.read_bytes()):
                    entries = (entry.partition(b"=") for entry in content.split(b"\0"))
                    found[int(file.parent.name)] = {name: value for name, _, value in entries}
        return found

    def front(self):
        """It is the one that was forked, and so has its parent's command line."""

        def command(pid):
            return Path(f"/proc/{pid}/cmdline").read_bytes()

        (front,) = (pid for pid in self.processes() if command(pid) == command(_stat(pid)[1]))
        return front

    def rank(self, rank):
        front = self.front()
        (pid,) = (
            pid
            for pid, environment in self.processes().items()
            if pid != front and b"%d" % rank in map(environment.get, _RANK_VARIABLES)
        )
        return pid

    def freeze(self, rank):
        """Stops a CPU rank, so that requests stay in flight. Returns its process id."""
        os.kill(pid := self.rank(rank), signal.SIGSTOP)
        wait_until(lambda: _stat(pid)[0] == "T")
        return pid


def hold_requests(server, checkpoint):
    """With rank 1 frozen: one request at the ranks, one behind it, and one still arriving."""
    frozen = server.freeze(1)
    inputs = [checkpoint.input_for("up", rows, seed=rows) for rows in (1, 9, 2)]
    clients = [server.client().send(inference("up", x)) for x in inputs[:2]]
    clients.append(server.client().begin_upload(inference("up", inputs[2])))
    server.wait_for_queue(3)
    return frozen, clients, [checkpoint.expected("up", x) for x in inputs]


def assert_sigterm_finishes_requests(server, checkpoint):
    probe = server.client()
    assert probe.send(READY).reply().status == 200
    frozen, clients, outputs = hold_requests(server, checkpoint)
    late = inference("up", checkpoint.input_for("up", 1))
    server.process.terminate()
    wait_until(lambda: probe.send(READY).reply().status == 503)
    probe.send(late).reply().assert_refused(503, "stopping")
    os.kill(frozen, signal.SIGCONT)
    clients[-1].finish_upload()
    for client, expected in zip(clients, outputs, strict=True):
        client.reply().assert_output(expected)


def _stat(pid):
    """The fields of /proc/PID/stat that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pid):
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(_stat(pid)[21]) * os.sysconf("SC_PAGESIZE")
