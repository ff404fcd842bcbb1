"""Describes a machine for the cost model, in a file that people can edit. Imports no torch."""

import dataclasses
import difflib
import json
from pathlib import Path
from typing import Any

from .. import files
from ..schedules.cost import NVLINK, Link

VERSION = 1

# Wide enough for any real machine, and narrow enough to catch bytes for GB or seconds for us.
_RANGES: dict[str, tuple[float, float]] = {
    "bf16_tflops": (1e-3, 1e6),
    "memory_gb_per_s": (0.1, 1e6),
    "memory_gb": (0.1, 1e5),
    "sms": (1, 4096),
    "gpus_per_domain": (1, 4096),
    "link_gb_per_s": (0.01, 1e5),
    "link_latency_us": (1e-3, 1e6),
    "store_gb_per_s": (0.01, 1e5),
    "store_latency_us": (1e-3, 1e6),
    "network_gb_per_s": (0.01, 1e5),
    "network_latency_us": (1e-3, 1e6),
}
_COUNTS = ("sms", "gpus_per_domain")
_BACKENDS = ("hopper", "portable")


@dataclasses.dataclass(frozen=True)
class Description:
    """The fields are the file's keys. Rates are sustained, for one GPU, and one way on a link.

    A domain is a set of GPUs that can write to each other's memory. `link` is a copy within one,
    `store` a kernel's own writes there, and `network` is between domains.
    """

    name: str
    bf16_tflops: float
    memory_gb_per_s: float
    sms: int
    gpus_per_domain: int
    link_gb_per_s: float
    link_latency_us: float
    store_gb_per_s: float | None = None
    store_latency_us: float | None = None
    network_gb_per_s: float = 50
    network_latency_us: float = 15
    backend: str = "hopper"
    source: str = ""
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        for key, (least, most) in _RANGES.items():
            value = getattr(self, key)
            if value is None and key in ("store_gb_per_s", "store_latency_us", "memory_gb"):
                continue
            if type(value) not in (int, float) or not least <= value <= most:
                raise ValueError(
                    f'"{key}" must be a number from {least:g} to {most:.0f}, '
                    f"not {json.dumps(value)}"
                )
            if key in _COUNTS:
                if value % 1:
                    raise ValueError(f'"{key}" must be a whole number, not {value}')
                object.__setattr__(self, key, int(value))
        if self.backend not in _BACKENDS:
            raise ValueError(
                f'"backend" must be "hopper" or "portable", not {json.dumps(self.backend)}'
            )
        if not (isinstance(self.name, str) and self.name.strip() and isinstance(self.source, str)):
            raise ValueError('"name" and "source" must be text, and "name" must not be empty')

    @property
    def link(self) -> Link:
        link = Link.nominal(self.link_gb_per_s * 1e9, self.link_latency_us / 1e6)
        if self.store_gb_per_s is not None:
            link = link._replace(store_bandwidth=self.store_gb_per_s * 1e9)
        if self.store_latency_us is not None:
            link = link._replace(store_latency=self.store_latency_us / 1e6)
        return link

    @property
    def network(self) -> Link:
        return Link.nominal(self.network_gb_per_s * 1e9, self.network_latency_us / 1e6)


_ASSUMED = "The latencies and a 400 Gb/s network port for each GPU are assumed."
_NVLINK_SOURCE = "The link is a peer copy between H100s, from NVIDIA/nccl#1264."

H200 = Description(
    "8 x H200",
    bf16_tflops=680,
    memory_gb_per_s=3900,
    memory_gb=141,
    sms=132,
    gpus_per_domain=8,
    link_gb_per_s=NVLINK.bandwidth / 1e9,
    link_latency_us=NVLINK.latency * 1e6,
    source=f"GEMM and memory rates were measured on one H200 at 700 W. {_NVLINK_SOURCE} {_ASSUMED}",
)
_H100 = dataclasses.replace(
    H200,
    name="8 x H100 SXM",
    memory_gb_per_s=2700,
    memory_gb=80,
    source="The H200's GEMM rate, and its memory rate scaled by the nominal 3.35 to 4.8 TB/s. "
    f"{_NVLINK_SOURCE} {_ASSUMED}",
)
BUILT_IN = {
    "h200": H200,
    "h100": _H100,
    "h800": dataclasses.replace(
        _H100,
        name="8 x H800",
        link_gb_per_s=200,
        source=f"The figures of h100, with the H800's nominal NVLink rate. {_ASSUMED}",
    ),
    "h200-nvl72": dataclasses.replace(
        H200,
        name="72 x H200 in one NVLink domain",
        gpus_per_domain=72,
        source=f"A hypothetical machine: the figures of h200 in a larger domain. {_ASSUMED}",
    ),
}


def from_measurements(
    name: str,
    gpus: int,
    link: Link | None,
    *,
    bf16_tflops: float,
    memory_bandwidth: float,
    sms: int,
    memory: int,
    backend: str = "hopper",
) -> Description:
    """Units are bytes and seconds. One GPU has no link, so NVLink's is assumed."""
    source = "Measured, apart from the network, which is assumed."
    if link is None:
        link, gpus = NVLINK, H200.gpus_per_domain
        source = f"One GPU was measured. {gpus} of them on NVLink, and the network, are assumed."
    rates = {
        "bf16_tflops": bf16_tflops,
        "memory_gb_per_s": memory_bandwidth / 1e9,
        "memory_gb": memory / 1e9,
        "link_gb_per_s": link.bandwidth / 1e9,
        "link_latency_us": link.latency * 1e6,
        "store_gb_per_s": link.store_bandwidth / 1e9,
        "store_latency_us": link.store_latency * 1e6,
    }
    rounded = {key: float(f"{rate:.4g}") for key, rate in rates.items()}
    return Description(
        name, sms=sms, gpus_per_domain=gpus, backend=backend, source=source, **rounded
    )


def load(machine: str | Path) -> Description:
    """A built-in machine's name, or a file."""
    if isinstance(machine, str) and machine.lower() in BUILT_IN:
        return BUILT_IN[machine.lower()]
    path = Path(machine)
    with files.blaming("the machine", path):
        if not path.exists():
            raise ValueError(f"it is neither a file nor one of {', '.join(BUILT_IN)}")
        document = files.read_object(path)
        files.check_version(document, VERSION)
        del document["version"]
        _check_keys(document)
        for key, value in document.items():
            if isinstance(value, str):
                document[key] = files.clean_name(value.lower() if key == "backend" else value)
        return Description(**document)


def _check_keys(document: dict[str, Any]) -> None:
    fields = {field.name: field for field in dataclasses.fields(Description)}
    for key in document:
        if key not in fields:
            close = difflib.get_close_matches(key.lower(), fields, n=1)
            hint = f'did you mean "{close[0]}"?' if close else f"the keys are {', '.join(fields)}"
            raise ValueError(f'"{key}" is not a known key; {hint}')
    for key, field in fields.items():
        if key not in document and field.default is dataclasses.MISSING:
            raise ValueError(f'"{key}" is missing')


def save(description: Description, path: Path) -> None:
    with files.blaming("the machine", path):
        files.replace(
            path, files.json_bytes({"version": VERSION, **dataclasses.asdict(description)})
        )
