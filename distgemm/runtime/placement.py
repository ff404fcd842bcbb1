"""Chooses a rank's device."""

import torch

from ..errors import DistGemmError
from ..gemms.families import can_run
from ..launch import World
from ..launch.gpus import visible_gpus

_placed_before = False  # by an earlier `init`


def program_places_ranks(world: World, timeout: float) -> bool:
    """Whether the ranks keep their current GPUs. All ranks call.

    GPU 0 is current whether or not it was chosen. So a rank goes by the others: if any is on a GPU
    that `init` would not have given it, the program has a mapping of its own.
    """
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    own = bool(current) and current != world.local_rank % torch.cuda.device_count()
    return any(world.exchange(b"1" * own, timeout)) or _placed_before


def why_torch_has_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install one of its CUDA builds"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        reason = "it sees none"
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda} and cannot use them: "
        f"{reason}. Update the driver, or install a build of torch for the CUDA version "
        "that nvidia-smi shows"
    )


def default_device() -> str:
    """The CPU only where there is no GPU, because it would be far slower without a word."""
    if torch.cuda.is_available():
        return "cuda"
    if gpus := visible_gpus():
        raise DistGemmError(
            f"the driver shows {len(gpus)} GPU{'s' * (len(gpus) > 1)}, but "
            f"{why_torch_has_no_gpu()}. To run on the CPU, ask for the cpu backend or set "
            "CUDA_VISIBLE_DEVICES to nothing."
        )
    return "cpu"


def choose_device(
    device: str | torch.device | None, backend: str | None, local_rank: int | None
) -> torch.device:
    """Makes a GPU current: the one named, or one that is current already, or `local_rank`'s."""
    global _placed_before
    if device is None:
        device = default_device() if backend is None else "cpu" if backend == "cpu" else "cuda"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}") from None
    if chosen.type not in ("cpu", "cuda") or (
        backend and (backend == "cpu") != (chosen.type == "cpu")
    ):
        raise ValueError(
            f"device {device!r} does not suit "
            + (f"backend {backend!r}" if backend else "any backend")
        )
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= count:
        wanted = f"backend {backend!r}" if backend and not count else f"device {device!r}"
        raise ValueError(f"{wanted} needs a CUDA GPU that is not there: torch sees {count}")
    index = (
        chosen.index
        if chosen.index is not None
        else torch.cuda.current_device() or (local_rank or 0) % count
    )
    if backend and not can_run(backend, torch.cuda.get_device_capability(index)):
        raise ValueError(f"backend {backend!r} cannot run on {torch.cuda.get_device_name(index)}")
    torch.cuda.set_device(index)
    _placed_before = True
    return torch.device("cuda", index)
