"""Finds the weight files of a Hugging Face folder, hashes them, and writes them from a stream."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from chatflow.flow.call import show_progress
from chatflow.storage.adapter_folder import find_adapter
from chatflow.storage.hub import name_and_revision
from chatflow.storage.processor_files import processor_files
from chatflow.storage.tensors import ShardWriter

FILE_BYTES = 4 * 2**30
_DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES = 16, 1 << 16


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def weights_digest(folder: Path) -> str:
    """A hash that tells two models' weights apart. It reads evenly spaced blocks of each file, not gigabytes.

    An adapter without weights beside it counts with its settings and its base.
    """
    digest = hashlib.sha256()
    if (adapter := find_adapter(str(folder))) and adapter.base != adapter.path:
        named, _ = name_and_revision(adapter.base)
        base = weights_digest(Path(named)) if Path(named).is_dir() else named
        digest.update(json.dumps(adapter.settings | {"base_model_name_or_path": base}, sort_keys=True).encode())
    for path in weight_files(folder):
        with path.open("rb") as file:
            for index in range(_DIGEST_BLOCKS):
                file.seek(path.stat().st_size * index // _DIGEST_BLOCKS)
                digest.update(file.read(_DIGEST_BLOCK_BYTES))
    return digest.hexdigest()[:12]


def copy_processor(path: str, folder: Path) -> None:
    """Copies the settings with which the multimodal model at `path`, or else its base, reads images and audio."""
    for name, content in processor_files(path).items():
        (folder / name).write_bytes(content)


def write_weights(folder: Path, pairs: Iterable[tuple[str, Tensor]], file_bytes: int | None = None) -> None:
    """Writes safetensors files as transformers names them. It holds one file's weights at a time, not the model's."""
    folder.mkdir(parents=True, exist_ok=True)
    contents: list[list[str]] = []  # the names in each file
    total_bytes = 0

    def write_part(weights: dict[str, Tensor]) -> None:
        save_file(weights, folder / f"{len(contents)}.part", metadata={"format": "pt"})
        contents.append(list(weights))
        show_progress()

    shards = ShardWriter(write_part, file_bytes or FILE_BYTES, copy=False)
    for name, weight in pairs:
        shards.add(name, weight)
        total_bytes += weight.nbytes
    shards.flush()

    # A file's name holds the number of files, which is known only now.
    sharded = len(contents) > 1
    weight_map: dict[str, str] = {}
    for i, names in enumerate(contents):
        file = f"model-{i + 1:05}-of-{len(contents):05}.safetensors" if sharded else SAFE_WEIGHTS_NAME
        (folder / f"{i}.part").replace(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if sharded:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
