"""Tells one model folder's weights from another's."""

import hashlib
from pathlib import Path

from chatflow.models.weight_files import weight_files

_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16


def weights_digest(folder: Path) -> str:
    """Tells two trained models apart by samples of their files, without reading gigabytes."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            for index in range(_SAMPLES):
                file.seek(path.stat().st_size * index // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
