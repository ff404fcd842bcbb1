"""NVRTC, behind a disk cache that concurrent ranks share."""

import contextlib
import functools
import hashlib
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..errors import DistGemmError
from .arguments import layout_assertions

_SOURCES = Path(__file__).parent.parent / "kernels"
_DIGEST_BYTES = 32


class Recipe(NamedTuple):
    """A file of kernels/, the macros that configure it, and the architecture to compile for."""

    file: str
    macros: tuple[tuple[str, object], ...]
    architecture: str

    def source(self) -> str:
        defines = "".join(f"#define DG_{name} {value}\n" for name, value in self.macros)
        return f'{defines}#include "{self.file}"\n{layout_assertions()}\n'

    def options(self) -> list[str]:
        return [f"-arch={self.architecture}", "-std=c++20", "-default-device", "-Xptxas=-v"]


def cache_directory() -> Path:
    if chosen := os.environ.get("DISTGEMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distgemm"


@functools.cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(_SOURCES.glob("*.cu*"))}


@functools.cache
def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise DistGemmError(
            "NVRTC, which compiles the kernels, is missing. It comes with torch's CUDA builds; "
            "beside a CPU build, run: pip install 'nvidia-cuda-nvrtc==13.0.*', "
            "or nvidia-cuda-nvrtc-cu12 with cuda-bindings 12"
        ) from error
    return nvrtc


def compile_recipe(recipe: Recipe) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log. Needs no GPU, and releases the GIL."""
    nvrtc, sources = _nvrtc(), _files()
    names = [name.encode() for name in sources]
    _, program = nvrtc.nvrtcCreateProgram(
        recipe.source().encode(), b"distgemm.cu", len(sources), list(sources.values()), names
    )
    try:
        options = [option.encode() for option in recipe.options()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DistGemmError(f"NVRTC failed on {recipe.file}, {recipe.architecture}:\n{text}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_path(recipe: Recipe) -> Path:
    identity = (recipe.source(), recipe.options(), _files(), _nvrtc().nvrtcVersion()[1:])
    return cache_directory() / "kernels" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}"


def cached_cubin(recipe: Recipe) -> bytes:
    """A missing, damaged or unwritable cache costs a compilation and nothing else."""
    path = cache_path(recipe)
    usable = is_private(path.parent)
    if usable:
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
                return entry[_DIGEST_BYTES:]
    cubin, _ = compile_recipe(recipe)
    if usable:
        try:
            files.replace(path, hashlib.sha256(cubin).digest() + cubin, mode=0o600)
        except OSError as error:
            warnings.warn(f"cannot add to the kernel cache: {error.strerror}", stacklevel=1)
    return cubin


def is_private(folder: Path) -> bool:
    """Whoever can write the cache can run code on this user's GPU."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022:
            return True
    warnings.warn(
        f"not caching kernels: {folder} cannot be made, or others can write to it. "
        "Set DISTGEMM_CACHE_DIR to a folder of your own.",
        stacklevel=1,
    )
    return False
