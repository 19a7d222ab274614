"""Measures the time and memory that reading and checking a dataset of text takes, in each format.

    python -m scripts.benchmark_reading [--rows 1000000]

Each row is a prompt of about 100 characters and an answer. Each format is read in a new process.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from scripts.measure import in_new_process, peak_mib, write_json_lines


def rows(count):
    for number in range(count):
        prompt = (
            f"A shop sells {number} pens on Monday, and twice as many on Tuesday. How many pens does it sell in all?"
        )
        yield {"prompt": prompt, "answer": str(3 * number)}


def write_text_prompts(path, count):
    write_json_lines(path, rows(count))


def write_chat_prompts(path, count):
    chats = (row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows(count))
    write_json_lines(path, chats)


def write_csv(path, count):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "answer"])
        writer.writeheader()
        writer.writerows(rows(count))


def write_parquet(path, count):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)


FORMATS = {
    "JSON Lines, text prompts": ("a.jsonl", write_text_prompts),
    "JSON Lines, chat prompts": ("a.jsonl", write_chat_prompts),
    "CSV": ("a.csv", write_csv),
    "Parquet": ("a.parquet", write_parquet),
}


def measure(path):
    """The rows read, the CPU seconds, and the peak memory in MiB."""
    started = time.process_time()
    dataset = read_dataset(DataConfig(train=str(path)), "train")
    return len(dataset), time.process_time() - started, peak_mib()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    count = parser.parse_args().rows
    print("| File | Size | CPU seconds | Peak memory |\n|---|---|---|---|")
    for label, (name, write) in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write, path := Path(folder, name), count)
            read, seconds, peak = in_new_process(measure, path)
            assert read == count
            print(f"| {label} | {path.stat().st_size / 2**20:,.0f} MiB | {seconds:.1f} | {peak:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
