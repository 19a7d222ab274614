"""Measures the time and memory that reading and checking a dataset of images takes, in each form.

    python -m scripts.benchmark_image_data --images 10000

Each image is a different JPEG of 640 × 480 pixels. Each form is read in a new process.
"""

import argparse
import base64
import io
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from scripts.measure import in_new_process, peak_mib, write_json_lines

PROMPT = [{"role": "user", "content": "<image>What is this?"}]
GROUP_ROWS = 100  # as the datasets library writes images


def files(count):
    """One picture of about a photo's size, with other bytes after its end each time."""
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8))
    coarse.resize((640, 480)).save(file := io.BytesIO(), "JPEG", quality=80)
    return (file.getvalue() + str(number).encode() for number in range(count))


def write_lines(path, images):
    write_json_lines(path, ({"prompt": PROMPT, "images": [image]} for image in images))


def write_paths(path, count):
    for number, data in enumerate(files(count)):
        (path.parent / f"{number}.jpg").write_bytes(data)
    write_lines(path, (f"{number}.jpg" for number in range(count)))


def write_urls(path, count):
    write_lines(path, ("data:image/jpeg;base64," + base64.b64encode(data).decode() for data in files(count)))


def write_parquet(path, count, group_rows=GROUP_ROWS):
    import pyarrow.parquet

    rows = ({"prompt": PROMPT, "images": [{"bytes": data, "path": ""}]} for data in files(count))
    table = pyarrow.Table.from_pylist(list(islice(rows, group_rows)))
    with pyarrow.parquet.ParquetWriter(path, table.schema, compression="none") as writer:
        while len(table):
            writer.write_table(table)
            table = pyarrow.Table.from_pylist(list(islice(rows, group_rows)))


def write_one_group(path, count):
    write_parquet(path, count, count)


FORMS = {
    "JSON Lines with paths": ("a.jsonl", write_paths),
    "JSON Lines with data: URLs": ("a.jsonl", write_urls),
    "Parquet with bytes": ("a.parquet", write_parquet),
    "Parquet in one row group": ("a.parquet", write_one_group),
}


def measure(path):
    """CPU seconds, seconds, the peak memory in MiB, and the milliseconds for one image's file."""
    started, cpu = time.perf_counter(), time.process_time()
    dataset = read_dataset(DataConfig(train=str(path)), "train")
    cpu, seconds = time.process_time() - cpu, time.perf_counter() - started
    images = [row["images"][0] for row in dataset.rows(np.linspace(0, len(dataset) - 1, 100))]
    started = time.perf_counter()
    for image in images:
        image.read()
    fetch = (time.perf_counter() - started) / len(images)
    return cpu, seconds, peak_mib(), 1000 * fetch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    arguments = parser.parse_args()
    print("| Form | Size | CPU seconds | Seconds | Peak memory | Reading one file |\n|---|---|---|---|---|---|")
    for form in arguments.forms:
        name, write = FORMS[form]
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write, path := Path(folder, name), arguments.images)
            size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20
            cpu, seconds, peak, fetch = in_new_process(measure, path)
        print(
            f"| {form} | {size:,.0f} MiB | {cpu:.1f} | {seconds:.1f} | {peak:,.0f} MiB | {fetch:.2f} ms |", flush=True
        )


if __name__ == "__main__":
    main()
