"""Finds the weight files of a Hugging Face folder, and writes them from a stream."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

FILE_BYTES = 4 * 2**30


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def write_weights(folder: Path, pairs: Iterable[tuple[str, Tensor]]) -> None:
    """Holds one file's worth at a time, where transformers' own writer needs the whole model."""
    folder.mkdir(parents=True, exist_ok=True)
    contents: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(contents)}.part", metadata={"format": "pt"})
        contents.append(list(held))
        held.clear()

    for name, weight in pairs:
        if held and sum(tensor.nbytes for tensor in held.values()) + weight.nbytes > FILE_BYTES:
            flush()
        held[name] = weight.contiguous()
        total += weight.nbytes
    flush()
    places: dict[str, str] = {}
    for i, names in enumerate(contents):
        file = f"model-{i + 1:05}-of-{len(contents):05}.safetensors" if contents[1:] else SAFE_WEIGHTS_NAME
        (folder / f"{i}.part").replace(folder / file)
        places |= dict.fromkeys(names, file)
    if contents[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
