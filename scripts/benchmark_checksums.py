"""Times the checksum of a model's file, which a run computes at each start, on 1 GiB that is in the page cache.

python -m scripts.benchmark_checksums
"""

import os
import statistics
import tempfile
import timeit
from pathlib import Path

from chatflow.storage.checksums import checksums

SIZE = 2**30

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.safetensors")).write_bytes(os.urandom(2**20) * (SIZE // 2**20))
        seconds = timeit.repeat(lambda: checksums([path], known={}), number=1, repeat=5)
    print(f"{SIZE / statistics.median(seconds) / 1e9:.1f} GB/s, the median of {len(seconds)}")
