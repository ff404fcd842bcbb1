"""Checks that need no ranks: what is installed, and whether it fits together."""

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Iterator, Sequence

from ...errors import DistGemmError
from ...launch import LaunchError
from ...launch.gpus import visible_gpus
from ...launch.launchers import find_launcher
from .report import Finding

_PACKAGES = ("distgemm", "torch", "cuda-bindings", "mpi4py", "mpich", "nccl4py")
# Named one by one, because a report is made to be passed on and others may hold secrets.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "MPI4PY_LIBMPI",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_LAUNCH_ORDER_IMPLICIT",
    "NCCL_IB_DISABLE",
    "NCCL_SOCKET_IFNAME",
)
_SMI_SECONDS = 30


def installed() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def ask_nvidia_smi(*arguments: str) -> list[str]:
    try:
        command = ["nvidia-smi", *arguments]
        return subprocess.check_output(command, text=True, timeout=_SMI_SECONDS).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def gpu_memory_gb() -> float | None:
    """Of this host's smallest GPU."""
    sizes = ask_nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits")
    return min((round(int(mib) * 2**20 / 1e9) for mib in sizes if mib.isdigit()), default=None)


def check_versions() -> Iterator[Finding]:
    versions = installed()
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    yield Finding(
        "ok",
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        details={"versions": versions, "platform": platform.platform(), "variables": variables},
    )


def check_cuda() -> Iterator[Finding]:
    import torch

    from ...runtime.placement import why_torch_has_no_gpu

    gpus = visible_gpus()
    if not gpus:
        yield Finding(
            "warning",
            "the driver shows no GPU, so only CPU ranks can be checked",
            "If there should be one, see nvidia-smi and CUDA_VISIBLE_DEVICES.",
        )
        return
    query = ("--query-gpu=name,driver_version,power.limit,compute_mode", "--format=csv")
    details = {"gpus": ask_nvidia_smi(*query), "topology": ask_nvidia_smi("topo", "-m")}
    if not torch.cuda.is_available():
        yield Finding(
            "FAILED",
            f"the driver shows {len(gpus)} GPUs, but torch {torch.__version__} can use none",
            f"{why_torch_has_no_gpu()}.",
            details,
        )
        return
    yield Finding("ok", f"{len(gpus)} visible, with CUDA {torch.version.cuda}", details=details)
    yield _check_compiler()


def _check_compiler() -> Finding:
    from ...cuda import jit, round_kernels

    try:
        jit.compile_recipe(round_kernels.recipe("bfloat16"))
    except DistGemmError as error:
        return Finding("FAILED", str(error), "Use the NVRTC that comes with torch's CUDA build.")
    if not jit.is_private(jit.cache_directory() / "kernels"):
        return Finding(
            "warning",
            "the kernel cache cannot be used, so every job compiles its kernels again",
            "Set DISTGEMM_CACHE_DIR to a folder that only you can write.",
        )
    return Finding("ok", "NVRTC compiles the kernels, and their cache is private")


def check_launcher(ranks: int) -> Iterator[Finding]:
    try:
        command: Sequence[str] = find_launcher("mpi", ranks, os.environ).command
    except LaunchError as error:
        yield Finding("warning", "MPI does not work, so torchrun starts the ranks", f"{error}.")
    else:
        yield Finding("ok", f"{command[0]} matches the MPI that mpi4py loads")
