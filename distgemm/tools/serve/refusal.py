"""How a request is turned down."""

from collections.abc import Mapping
from http import HTTPStatus


class Refusal(Exception):
    """Becomes a response with this status, and the message as the protocol's `error`."""

    def __init__(
        self,
        message: str,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def too_large(what: str, limit: int, advice: str = "send fewer rows") -> Refusal:
    message = f"{what} exceeds the limit of {limit} bytes; {advice}"
    return Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def unavailable(reason: str) -> Refusal:
    return Refusal(reason, HTTPStatus.SERVICE_UNAVAILABLE)
