"""What the planner knows of a cluster: its size, a device's memory, and its speeds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from chatflow.config.document import MAX_BYTES, parse
from chatflow.config.schema import Positive, Section
from chatflow.config.text import decoded_lines
from chatflow.records.errors import Refused, suggest

GB = 10**9
LOOPBACK = 2.0 * GB  # bytes a second through gloo, between processes of one node
_USABLE = 0.95  # of a device's memory. The rest is for fragmentation
_REACHED = 0.75  # of a data sheet's bandwidths


@dataclass(frozen=True)
class Cluster:
    """The devices that the planner may use: their kind, memory and number."""

    device: str
    on_gpu: bool
    memory: float  # bytes of a GPU, or those that a node's CPU devices share
    nodes: int = 1
    per_node: int = 1

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    @property
    def usable(self) -> float:
        return _USABLE * self.memory


@dataclass(frozen=True)
class Pace:
    """The cost of a pass, in seconds for each layer, for each weight, and for each product of a weight and a token."""

    layer: float
    weight: float
    product: float

    def seconds(self, layers: float, weights: float, products: float) -> float:
        return layers * self.layer + weights * self.weight + products * self.product


@dataclass(frozen=True)
class Speeds:
    """The speeds of one device, in its default precision. Bandwidths are bytes a second, one way."""

    forward: Pace
    train: Pace  # forward and backward
    decode: Pace
    memory: float
    link: float  # to another device of the node
    network: float  # to another node
    host: float
    latency: float  # seconds of a small collective between two ranks
    repack: float = 0.0  # seconds a weight, before a CPU samples
    alone: float = 1.0  # times as fast while the others are idle: CPU devices share caches, memory and even cores


class DataSheet(Section):
    """A GPU's peak figures, which are also the keys of a device file."""

    memory_gb: Positive
    tflops: Positive  # dense bfloat16
    memory_gb_per_s: Positive
    link_gb_per_s: Positive
    network_gb_per_s: Positive  # a node's, divided by its GPUs
    host_gb_per_s: Positive
    efficiency: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.5  # of `tflops`, in a large pass

    def speeds(self) -> Speeds:
        """The times for each layer are those of launching its kernels from Python, and are assumed."""
        peaks = self.memory_gb_per_s, self.link_gb_per_s, self.network_gb_per_s, self.host_gb_per_s
        memory, link, network, host = (_REACHED * GB * peak for peak in peaks)
        weight, product = 2 / memory, 2 / (self.efficiency * self.tflops * 1e12)
        paces = Pace(3e-4, weight, product), Pace(9e-4, 3 * weight, 3 * product), Pace(6e-4, weight, product)
        return Speeds(*paces, memory, link, network, host, latency=1e-5)


def _sheet(*figures: float) -> DataSheet:
    return DataSheet(**dict(zip(DataSheet.model_fields, figures, strict=False)))


# The SXM parts. docs/placement.md has the sources.
DATA_SHEETS = {
    "a100-80gb": _sheet(80, 312, 2039, 300, 25, 32),
    "h100-80gb": _sheet(80, 989, 3350, 450, 50, 64),
    "h200": _sheet(141, 989, 4800, 450, 50, 64),
}


def data_sheet(name: str) -> DataSheet:
    """A built-in data sheet, or the one in the YAML file `name`."""
    if name in DATA_SHEETS:
        return DATA_SHEETS[name]
    try:
        with Path(name).expanduser().open("rb") as file:
            if len(file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise Refused(f"--device: {name} is too large for a device file; name a YAML file of a few lines")
            file.seek(0)
            text = "".join(decoded_lines(file, name, MAX_BYTES + 1))
    except OSError:
        raise Refused(
            f'--device: "{name}" is no device and no readable file; {suggest(name, [*DATA_SHEETS, "local"])}'
        ) from None
    document = parse(text, lambda line: f"{name}:{line}", Path.cwd())
    keys = list(DataSheet.model_fields)
    if not isinstance(document.value, dict):
        raise Refused(f"{name}: holds no keys; a device file has {', '.join(keys)}")
    try:
        return DataSheet.model_validate(document.value)
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        problem = {
            "extra_forbidden": f"unknown key; {suggest(str(error['loc'][0]), keys)}",
            "missing": "this key is required; add it",
        }.get(error["type"], f"{error['msg'].replace('Input should', 'must')}, but is {error['input']!r}")
        raise Refused(document.message(error["loc"], problem)) from None
