"""The messages of the Open Inference Protocol, with Triton's binary tensor extension."""

import itertools
import json
import reprlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from .catalog import Model

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
VERSION = "1"

_DATATYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}
_LONGEST_JSON_NUMBER = len("-1.1754943508222875e-38,")
_UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")

_abridged = reprlib.Repr()
_abridged.maxstring, _abridged.maxlevel = 120, 2
quoted = _abridged.repr  # for whatever a client sent, which may be huge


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


class Inference(NamedTuple):
    """A valid request. `data` holds its rows in the model's dtype."""

    rows: int
    data: bytes
    wants_binary: bool
    id: str | None


def describe(model: Model) -> dict[str, object]:
    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": "distgemm_safetensors",
        "inputs": [_tensor("input", model, -1, model.in_features)],
        "outputs": [_tensor("output", model, -1, model.out_features)],
    }


def _tensor(name: str, model: Model, *shape: int) -> dict[str, object]:
    return {"name": name, "datatype": _DATATYPES[model.dtype], "shape": shape}


def parse_request(model: Model, body: bytes, json_length: int, limit: int) -> Inference:
    """`limit` bounds the bytes of the output."""
    message, binary = _split(body, json_length)
    if not isinstance(identifier := message.get("id"), str | None):
        raise Refusal(f"id must be a string, not {quoted(identifier)}")
    tensor = _only_tensor(message, "input")
    rows, wants_binary = _count_rows(model, tensor), _wants_binary(message)
    if wants_binary and rows * model.output_row_bytes > limit:
        raise too_large(f"an output of shape {quoted([rows, model.out_features])}", limit)
    if not wants_binary and json_bytes_for(model, rows) > limit:
        what = f"a JSON output of shape {quoted([rows, model.out_features])}"
        raise too_large(what, limit, "send fewer rows, or ask for binary data")

    declared = _parameters(tensor).get("binary_data_size")
    if (declared is None) == ("data" not in tensor):
        raise Refusal("the input must have either data or the parameter binary_data_size")
    if declared is None:
        if binary:
            raise Refusal(f"{len(binary)} bytes follow the JSON, but no binary_data_size is given")
        return Inference(rows, _from_json(model, rows, tensor["data"]), wants_binary, identifier)
    expected = rows * model.input_row_bytes
    if type(declared) is not int or declared != expected:
        raise Refusal(f"binary_data_size must be {expected} for that shape, not {quoted(declared)}")
    if len(binary) != expected:
        raise Refusal(f"{expected} bytes of binary data must follow the JSON, not {len(binary)}")
    return Inference(rows, binary, wants_binary, identifier)


def json_bytes_for(model: Model, rows: int) -> int:
    return rows * model.out_features * _LONGEST_JSON_NUMBER


def _refuse_constant(name: str) -> NoReturn:
    raise Refusal(f"JSON cannot hold {name}; send binary data")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_bytes_in(body: bytes, header: str | None) -> int:
    try:
        length = len(body) if header is None else int(header)
    except ValueError:
        length = -1
    if not 0 <= length <= len(body):
        raise Refusal(
            f"{JSON_LENGTH_HEADER} must be a number up to the body's {len(body)} bytes, "
            f"not {quoted(header)}"
        )
    return length


def _split(body: bytes, length: int) -> tuple[dict[str, Any], bytes]:
    try:
        message = _decode(body[:length].decode())
    except (ValueError, RecursionError) as error:
        raise Refusal(
            f"the body must be JSON, or begin with {JSON_LENGTH_HEADER} bytes of it: {error}"
        ) from None
    if not isinstance(message, dict):
        raise Refusal(f"the request must be a JSON object, not {quoted(message)}")
    return message, body[length:]


def _only_tensor(message: dict[str, Any], name: str) -> dict[str, Any]:
    tensors = message.get(name + "s")
    if not (isinstance(tensors, list) and len(tensors) == 1 and isinstance(tensors[0], dict)):
        raise Refusal(f"{name}s must be a list of one tensor, named {name!r}")
    if (given := tensors[0].get("name")) != name:
        raise Refusal(f"the {name} must be named {name!r}, not {quoted(given)}")
    return tensors[0]


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    """Unknown ones are ignored, but for those that change where or what the tensors are."""
    if (parameters := owner.get("parameters")) is None:
        return {}
    if not isinstance(parameters, dict):
        raise Refusal(f"parameters must be an object, not {quoted(parameters)}")
    for name in _UNSUPPORTED_PARAMETERS:
        if name in parameters:
            raise Refusal(f"{name} is not supported; the only extension is binary_tensor_data")
    return parameters


def _count_rows(model: Model, tensor: dict[str, Any]) -> int:
    datatype, shape = tensor.get("datatype"), tensor.get("shape")
    if datatype != _DATATYPES[model.dtype]:
        raise Refusal(f"datatype must be {_DATATYPES[model.dtype]}, not {quoted(datatype)}")
    if isinstance(shape, list) and len(shape) == 2:
        rows, columns = shape
        if (
            type(rows) is int
            and type(columns) is int
            and rows >= 0
            and columns == model.in_features
        ):
            return rows
    raise Refusal(f"shape must be [rows, {model.in_features}], not {quoted(shape)}")


def _wants_binary(message: dict[str, Any]) -> bool:
    wanted = _parameters(message).get("binary_data_output", False)
    if message.get("outputs") not in (None, []):
        wanted = _parameters(_only_tensor(message, "output")).get("binary_data", wanted)
    if not isinstance(wanted, bool):
        raise Refusal(f"binary_data and binary_data_output must be booleans, not {quoted(wanted)}")
    return wanted


def _from_json(model: Model, rows: int, data: object) -> bytes:
    width = model.in_features
    if not isinstance(data, list):
        raise Refusal(f"data must be a list of numbers, not {quoted(data)}")
    if all(isinstance(row, list) and len(row) == width for row in data):
        data = list(itertools.chain.from_iterable(data))
    # numpy would take true, null and "1" for numbers.
    if len(data) != rows * width or not set(map(type, data)) <= {int, float}:
        raise Refusal(f"data must be {rows * width} numbers, flat or in rows of {width}")
    try:
        values = torch.from_numpy(np.array(data, np.float64)).to(model.dtype)
    except OverflowError:
        values = None
    if values is None or not values.isfinite().all():
        raise Refusal(f"data must be within the range of {_DATATYPES[model.dtype]}")
    return values.view(torch.uint8).numpy().tobytes() if rows else b""


def encode_response(
    model: Model, inference: Inference, parts: list[bytes]
) -> tuple[bytes, dict[str, str]]:
    """The body and headers for an output whose rows are in `parts`."""
    output = _tensor("output", model, inference.rows, model.out_features)
    message = {"model_name": model.name, "model_version": VERSION, "outputs": [output]}
    if inference.id is not None:
        message["id"] = inference.id
    if not inference.wants_binary:
        output["data"] = _to_json(model, parts) if parts else []
        return _encode(message).encode(), {"Content-Type": "application/json"}
    output["parameters"] = {"binary_data_size": inference.rows * model.output_row_bytes}
    head = _encode(message).encode()
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(head))}
    return b"".join([head, *parts]), headers


def _to_json(model: Model, parts: list[bytes]) -> list[float]:
    values = torch.frombuffer(bytearray().join(parts), dtype=model.dtype)
    if not values.isfinite().all():
        raise Refusal(
            "the output has NaN or infinity, which JSON cannot hold; ask for binary data",
            HTTPStatus.UNPROCESSABLE_ENTITY,
        )
    return values.tolist()
