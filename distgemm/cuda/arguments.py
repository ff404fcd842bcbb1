"""The structures of kernels/arguments.cuh. Each compilation checks them against it."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_uint32, c_uint64

from ..schedules.inbox import MOST_RANKS

MAX_RANKS = 128
MAX_PANELS = 3
MAX_OUTPUTS = MAX_PANELS + 2

TYPES = ("bfloat16", "float16", "float32")
FP8_TYPE = len(TYPES)
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")  # as in kernels/fp8.cuh

_Pointer = c_uint64
_TensorMap = c_uint64 * 16
_Fields = list[tuple[str, type]]


def _all(kind: type, names: str) -> _Fields:
    return [(name, kind) for name in names.split()]


def _padded(fields: _Fields) -> _Fields:
    """Rounds a structure up to a tensor map's alignment, which ctypes cannot express."""
    bare = type("Bare", (ctypes.Structure,), {"_fields_": fields})
    return [*fields, ("_padding", ctypes.c_uint8 * (-ctypes.sizeof(bare) % 64))]


class Matrix(ctypes.Structure):
    _fields_ = [
        ("data", _Pointer),
        *_all(c_int64, "row_stride column_stride batch_stride"),
        *_all(c_int, "rows columns type"),
    ]


class Operand(ctypes.Structure):
    _fields_ = _padded([("maps", _TensorMap * 2), *_all(c_int, "rows last_rows")])


class Epilogue(ctypes.Structure):
    _fields_ = [
        ("c", Matrix),
        ("bias", Matrix * MAX_PANELS),
        ("amax", _Pointer),
        *_all(c_float, "alpha beta"),
        *_all(c_int, "activation pairwise rounds_total"),
    ]


class Destination(ctypes.Structure):
    _fields_ = _padded(
        [
            ("map", _TensorMap),
            ("matrix", Matrix),
            *_all(c_int, "row column has_map counter"),
            ("parts", c_uint32),
            ("flag", _Pointer),
        ]
    )


class Wait(ctypes.Structure):
    _fields_ = _all(c_int, "flag sender position")


class ListedTile(ctypes.Structure):
    _fields_ = _all(c_int, "row column panel first_k_block first count")


class Sum(ctypes.Structure):
    _fields_ = [
        ("first_source", _Pointer),
        ("spacing", c_int64),
        *_all(c_int, "sources first_wait waits first_destination destinations"),
        *_all(c_int, "row column rows columns vectors_per_row pieces piece_vectors"),
        *_all(c_int, "claimed copies"),
    ]


class Push(ctypes.Structure):
    _fields_ = [
        *_all(_Pointer, "source target flag"),
        *_all(c_uint32, "pitch vectors_per_row vectors piece_vectors first_piece pieces parts"),
        ("counter", c_int),
    ]


class Control(ctypes.Structure):
    _fields_ = [
        *_all(c_uint32, "poisoned round plan busy blocks_done"),
        *_all(c_int, "rank size"),
        ("timeout", c_uint64),
        *_all(_Pointer, "failure running"),
        *_all(_Pointer * MAX_RANKS, "peers announcements"),
        ("entered", c_uint64 * (2 * MAX_RANKS)),
        ("headers", c_uint32 * (4 * MAX_RANKS)),
    ]


class Tables(ctypes.Structure):
    _fields_ = [
        *_all(_Pointer, "control tiles waits routes destinations sums pushes"),
        ("sum_count", c_int),
        ("pushed_pieces", c_uint32),
        ("claimed_pushes", c_int),
    ]


class GemmArguments(ctypes.Structure):
    _fields_ = _padded(
        [
            ("a", Operand),
            ("b", Operand * MAX_PANELS),
            ("d", Destination * MAX_PANELS),
            ("epilogue", Epilogue),
            ("tables", Tables),
            *_all(Matrix, "a_scale d_scale"),
            ("b_sides", Matrix * MAX_PANELS),
            ("offsets", _Pointer),
            *_all(c_int, "groups grouped_extent skips_padding"),
            *_all(c_uint64, "a_policy b_policy"),
            *_all(c_int, "k_blocks a_batched b_batched tiles tile_rows tile_columns"),
            ("panel_ends", c_int * MAX_PANELS),
            *_all(c_int, "band prefetched_steps"),
            ("indexed", Matrix),
            *_all(_Pointer, "indices row_weights"),
        ]
    )


class AmpereArguments(ctypes.Structure):
    _fields_ = [
        ("a", Matrix),
        *_all(Matrix * MAX_PANELS, "b d"),
        ("epilogue", Epilogue),
        ("tables", Tables),
        *_all(c_int, "depth k_blocks is_plain tiles tile_rows tile_columns"),
        ("panel_ends", c_int * MAX_PANELS),
        ("band", c_int),
    ]


class BeginArguments(ctypes.Structure):
    _fields_ = [
        ("control", _Pointer),
        *_all(Matrix, "shard staged scales staged_scales"),
        ("rows_per_scale", c_int),
        ("plan", c_uint32),
        ("words", c_int),
    ]


class WaitArguments(ctypes.Structure):
    _fields_ = [*_all(_Pointer, "control waits"), ("count", c_int)]


class AddArguments(ctypes.Structure):
    _fields_ = [("sum", Sum), ("epilogue", Epilogue), ("result", Matrix)]


class FinishArguments(ctypes.Structure):
    _fields_ = [
        ("tables", Tables),
        ("epilogue", Epilogue),
        ("outputs", Matrix * MAX_OUTPUTS),
        ("arrivals", WaitArguments),
        ("nccl_ranks", c_int),
    ]


class ExchangeArguments(ctypes.Structure):
    _fields_ = [
        ("control", _Pointer),
        ("epilogue", Epilogue),
        *_all(Matrix, "source result weight normed normed_scale"),
        ("inbox", _Pointer),
        *_all(_Pointer * MOST_RANKS, "outboxes announcements"),
        ("first_rows", c_int * (MOST_RANKS + 1)),
        *_all(c_int, "rank ranks rows row_vectors row_pieces"),
        *_all(c_uint32, "part_bytes second_trip half_bytes"),
        *_all(c_int, "batches batch_pieces teams team_blocks team_warps"),
        *_all(c_int, "has_gpu_to_itself follows_own_gemm"),
        ("plan", c_uint32),
        ("eps", c_float),
    ]


class GatingArguments(ctypes.Structure):
    _fields_ = [*_all(_Pointer, "grad gate up joined"), *_all(c_uint32, "vectors vectors_per_row")]


class QuantizeArguments(ctypes.Structure):
    _fields_ = [
        *_all(_Pointer, "source values scales"),
        *_all(c_uint32, "rows vectors_per_row segments_per_row segment_vectors"),
    ]


class CastArguments(ctypes.Structure):
    _fields_ = [
        *_all(Matrix, "source source_scales"),
        *_all(Matrix * 2, "values scales"),
        *_all(_Pointer, "largest fingerprint last_fingerprint"),
        ("part", c_int),
    ]


class SortArguments(ctypes.Structure):
    _fields_ = [
        *_all(_Pointer, "indices sorted order ends places tokens counts"),
        *_all(c_int, "routes experts choices is_wide"),
    ]


class RouteArguments(ctypes.Structure):
    _fields_ = [
        *_all(Matrix, "tokens routes"),
        *_all(_Pointer, "places weights chosen"),
        ("choices", c_int),
    ]


class RouteGradientArguments(ctypes.Structure):
    _fields_ = [*_all(Matrix, "grad gate up joined"), *_all(_Pointer, "places weights of_weights")]


class Span(ctypes.Structure):
    _fields_ = [*_all(c_uint64, "start end"), *_all(c_int, "block warp kind first second")]


_GemmStorage = ctypes.c_uint8 * (ctypes.sizeof(GemmArguments) + 64)


def aligned_gemm_arguments() -> GemmArguments:
    """The driver edits tensor maps in place only at multiples of 64 bytes."""
    storage = _GemmStorage()
    return GemmArguments.from_buffer(storage, -ctypes.addressof(storage) % 64)


def layout_assertions() -> str:
    """C++ that fails to compile if a structure here differs from the kernels' own."""
    lines = []
    for structure in globals().values():
        if isinstance(structure, type) and issubclass(structure, ctypes.Structure):
            name = structure.__name__
            lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});")
            for field, *_ in structure._fields_:
                if field != "_padding":
                    offset = f"u64(__INTADDR__(&(({name}*)0)->{field}))"  # NVRTC has no offsetof
                    lines.append(f"static_assert({offset} == {getattr(structure, field).offset});")
    return "\n".join(lines)
