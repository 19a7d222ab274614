"""Measures what `chatflow check` takes to refuse inputs that are far past a limit: seconds and memory beyond start-up.

    python -m scripts.benchmark_limits [NAME ...]

Each input is checked in a fork of a process that has already checked a good config. It needs Linux.
"""

import gzip
import io
import json
import multiprocessing
import re
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from chatflow.cli.main import main
from scripts.harness.runs import Shelf

MIB = 1 << 20


def line(row):
    return json.dumps(row).encode() + b"\n"


def parquet(make_columns, **options):
    import pyarrow
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(make_columns(pyarrow)), file, store_schema=False, **options)
    return file.getvalue()


def aliases(first, form):
    levels = (f"a{i}: &a{i} " + form.replace("ALIASES", ",".join([f"*a{i - 1}"] * 10)) for i in range(1, 12))
    return "\n".join([f"a0: &a0 {first}", *levels]).encode()


FILES = {
    "line.jsonl": lambda: b'{"prompt": "' + b"x" * 160 * MIB,
    "lines.json": lambda: b'[{"prompt": [\n' + b"1,\n" * 53 * MIB,
    "cells.csv": lambda: b"prompt,a\n" + b'"x\n",' * 32 * MIB,
    "columns.csv": lambda: ",".join(["prompt", *map(str, range(2_000_000))]).encode(),
    "columns.jsonl": lambda: line({"prompt": "a"} | dict.fromkeys(map(str, range(1_200_000)), 1)),
    "columns.parquet": lambda: parquet(lambda _: {str(name): ["a"] * 300 for name in ("prompt", *range(10_000))}),
    "nested.jsonl": lambda: b'{"prompt": "a", "x": ' + b"[" * MIB + b"]" * MIB + b"}",
    "messages.jsonl": lambda: line({"prompt": [{"role": "user", "content": "hi"}] * 400_000}),
    "prompt.jsonl": lambda: line({"prompt": "word " * 3_000_000}),
    "blank.csv": lambda: b"prompt,a\n" + b",\n" * 11_000_000,
    "empty.json": lambda: b"[" + b"{}," * 2_500_000,
    "bomb.jsonl.gz": lambda: gzip.compress(b"\n" * 16 * MIB) * 640,
    "bomb.parquet": lambda: parquet(
        lambda pa: {"prompt": pa.DictionaryArray.from_arrays([0] * 300, ["x" * 160 * MIB])}
    ),
    "size.yaml": lambda: b"a: " + b"x" * 10 * MIB,
    "nested.yaml": lambda: b"a: " + b"[" * 500_000,
    "keys.yaml": lambda: "".join(f"k{index}: 1\n" for index in range(90_000)).encode(),
    "aliases.yaml": lambda: aliases("[x, x]", "[ALIASES]"),
    "merges.yaml": lambda: aliases("{x: 1}", "{<<: [ALIASES]}"),
}
OVERRIDES = ["data.prompts_per_step=1e7", "params.samples_per_prompt=1e7", "pools.main.devices=655360"]


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def check(arguments):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return main(["check", *map(str, arguments)])


def measure(name, arguments):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = resident_mib("VmRSS"), time.perf_counter()
    status = check(arguments)
    seconds, memory = time.perf_counter() - started, resident_mib("VmHWM") - before
    print(f"{name:32} status {status}  {seconds:4.1f} s  {memory:4.0f} MiB", flush=True)


def in_fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


def run(folder, names):
    (config := folder / "config.yaml").write_bytes(line(Shelf(folder).grpo(folder / "run")))
    assert check([config]) == 0
    for name in names:
        if name not in FILES:
            in_fork(measure, name, [config, name])
            continue
        in_fork(lambda path: path.write_bytes(FILES[path.name]()), path := folder / name)
        in_fork(measure, name, [path] if path.suffix == ".yaml" else [config, f"data.train={path}"])
        path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), sys.argv[1:] or [*FILES, *OVERRIDES])
