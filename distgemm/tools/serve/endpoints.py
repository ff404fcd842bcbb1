"""The HTTP endpoints: who may call them, what they answer, and how many requests may wait."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import TypeVar

from aiohttp import web
from anyio import BrokenWorkerProcess, CapacityLimiter, to_process
from prometheus_client.exposition import choose_encoder

from .. import VERSION
from . import bodies, protocol
from .access import Token
from .batching import Batcher
from .catalog import Model
from .metrics import Metrics
from .protocol import JSON_LENGTH_HEADER, Refusal, quoted, unavailable
from .settings import Settings

# A model's name may have slashes, which tritonclient does not escape.
_MODEL_PATH = re.compile(r"/v2/models/(.+?)(?:/versions/([^/]+))?(/infer|/ready)?", re.DOTALL)
_HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")
_TRITONS_LIST = "/v2/repository/index"
_SERVER_PATHS = (*_HEALTH_PATHS, "/v2", "/v2/models", _TRITONS_LIST, "/metrics")
_ABOUT = {"name": "distgemm", "version": VERSION, "extensions": ["binary_tensor_data"]}
_LARGE_JSON_BYTES = 1 << 20

_Result = TypeVar("_Result")


class Endpoints:
    """`closed` says why no request is being accepted, or is None."""

    def __init__(
        self,
        settings: Settings,
        models: Sequence[Model],
        token: Token | None,
        batcher: Batcher,
        metrics: Metrics,
    ) -> None:
        self.closed: str | None = "the models are still loading"
        self._settings, self._token = settings, token
        self._batcher, self._metrics = batcher, metrics
        self._models = {model.name: model for model in models}
        self._inferred_at = {f"/v2/models/{model.name}/infer": model for model in models}
        self._converters = CapacityLimiter(2)
        self._accepted: dict[int, web.BaseRequest] = {}
        self._all_answered = asyncio.Event()
        metrics.queued.set_function(lambda: len(self._accepted))

    async def handle(self, request: web.BaseRequest) -> web.Response:
        path, model = request.path, None
        try:
            if self._token is not None and path not in _HEALTH_PATHS:
                _authorise(request, self._token)
            model, action = self._route(path)
            posts = action == "/infer" or path == _TRITONS_LIST
            _require_method(request, "POST" if posts else "GET")
            if model is None:
                return self._answer_for_server(request)
            if action == "/infer":
                return await self._infer(request, model)
            if action == "/ready":
                return self._readiness(name=model.name)
            return web.json_response(protocol.describe(model))
        except Refusal as refusal:
            if path.endswith("/infer"):
                self._metrics.count_refusal(model, refusal.status)
            return web.json_response(
                {"error": str(refusal)}, status=refusal.status, headers=refusal.headers
            )

    def _route(self, path: str) -> tuple[Model | None, str | None]:
        if model := self._inferred_at.get(path):
            return model, "/infer"
        if path in _SERVER_PATHS:
            return None, None
        if not (match := _MODEL_PATH.fullmatch(path)):
            known = ", ".join([*_SERVER_PATHS, "/v2/models/NAME[/ready|/infer]"])
            raise Refusal(f"there is no {quoted(path)}, only {known}", HTTPStatus.NOT_FOUND)
        name, version, action = match.groups()
        if name not in self._models:
            message = f"there is no model {quoted(name)}, only {quoted(list(self._models))}"
            raise Refusal(message, HTTPStatus.NOT_FOUND)
        if version not in (None, protocol.VERSION):
            message = f"there is no version {quoted(version)}, only {protocol.VERSION!r}"
            raise Refusal(message, HTTPStatus.NOT_FOUND)
        return self._models[name], action

    def _answer_for_server(self, request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            encode, content_type = choose_encoder(request.headers.get("Accept", ""))
            body = encode(self._metrics.registry)
            return web.Response(body=body, headers={"Content-Type": content_type})
        if request.path == "/v2/models":
            return web.json_response({"models": list(self._models)})
        if request.path == _TRITONS_LIST:
            state = "UNAVAILABLE" if self.closed else "READY"
            about = {"version": protocol.VERSION, "state": state}
            return web.json_response([{"name": name, **about} for name in self._models])
        if request.path == "/v2/health/ready":
            return self._readiness(live=True)
        return web.json_response(_ABOUT if request.path == "/v2" else {"live": True})

    def _readiness(self, **fields: object) -> web.Response:
        ready = self.closed is None
        status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
        return web.json_response({**fields, "ready": ready}, status=status)

    async def _infer(self, request: web.BaseRequest, model: Model) -> web.Response:
        """A request holds its place from before its body until after its response.

        So the queue's limit also bounds the memory that slow clients can take.
        """
        settings, start = self._settings, time.perf_counter()
        if self.closed is not None:
            raise unavailable(self.closed)
        if len(self._accepted) >= settings.max_queue:
            message = f"the queue is at its limit of {settings.max_queue} requests; try again"
            raise Refusal(message, HTTPStatus.TOO_MANY_REQUESTS, {"Retry-After": "1"})
        self._accepted[id(request)] = request
        try:
            limit = settings.max_body_bytes
            body = await bodies.receive(request, limit, settings.client_timeout)
            size = protocol.json_bytes_in(body, request.headers.get(JSON_LENGTH_HEADER))
            asked = await self._convert(size, protocol.parse_request, model, body, size, limit)
            parts = await self._batcher.multiply(model, asked.data)
            size = 0 if asked.wants_binary else protocol.json_bytes_for(model, asked.rows)
            body, headers = await self._convert(size, protocol.encode_response, model, asked, parts)
            response = web.Response(body=body, headers=headers)
            await bodies.deliver(request, response, settings.client_timeout)
        finally:
            del self._accepted[id(request)]
            if not self._accepted:
                self._all_answered.set()
        self._metrics.count_success(model, time.perf_counter() - start)
        return response

    async def _convert(self, size: int, work: Callable[..., _Result], *given: object) -> _Result:
        """Much JSON goes to another process. In a thread it would hold the interpreter's lock."""
        if size <= _LARGE_JSON_BYTES:
            return work(*given)
        try:
            return await to_process.run_sync(work, *given, limiter=self._converters)
        except BrokenWorkerProcess:
            raise unavailable("the process that converts JSON was lost; try again") from None

    def interrupt_uploads(self, reason: str) -> None:
        for request in self._accepted.values():
            if not request.content.is_eof():
                request.content.set_exception(unavailable(reason))

    async def finish_accepted(self) -> None:
        if self._accepted:
            self._all_answered.clear()
            await self._all_answered.wait()


def _authorise(request: web.BaseRequest, token: Token) -> None:
    if not token.admits(request.headers.get("Authorization", "")):
        message = "the header 'Authorization: Bearer TOKEN' must give this server's token"
        raise Refusal(message, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})


def _require_method(request: web.BaseRequest, method: str) -> None:
    if request.method != method:
        message = f"the method must be {method}, not {quoted(request.method)}"
        raise Refusal(message, HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": method})
