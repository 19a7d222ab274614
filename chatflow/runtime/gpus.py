"""The GPU that a worker was promised. A run never falls back from it to the CPU."""

import torch

from chatflow.config.schema import Config
from chatflow.parallel.rendezvous import default_device
from chatflow.records.errors import Refused


def require_gpu() -> torch.device:
    """The first visible GPU. Ray counts GPUs by asking the driver, so it also offers one that torch cannot use."""
    try:
        torch.cuda.init()
    except Exception as error:  # an AssertionError in a build without CUDA, and other kinds in one with it
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise Refused(
            f"device: the run is on GPUs, but torch {torch.__version__}, built {built}, cannot use one: {error}\n"
            "Install a build of torch for a CUDA version that the driver supports (nvidia-smi shows it), "
            "or set device: cpu."
        ) from None
    return torch.device("cuda", 0)


def local_device(config: Config) -> torch.device:
    """The one device of an in-process run."""
    if config.device == "auto":
        return default_device()
    return require_gpu() if config.device == "cuda" else torch.device("cpu")


def gpu_memory() -> int | None:
    """The bytes of the first visible GPU, free or not. None if torch cannot use it."""
    try:
        return int(torch.cuda.get_device_properties(require_gpu()).total_memory)
    except Refused:
        return None
