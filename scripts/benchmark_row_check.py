"""Compares the CPU time of checking rows with that of rendering and tokenising them once with transformers."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that the reference wastes no time on threads

from chatflow.compiler.row_checks import check_rows
from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.tokenization.survey import Survey
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.runs import write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (Path(__file__).parent.parent / "README.md").read_text().split()
BATCH = 1000


def chat(draw, *lengths):
    roles = ("user", "assistant") * len(lengths)
    return [{"role": r, "content": " ".join(draw.choices(WORDS, k=n))} for r, n in zip(roles, lengths, strict=False)]


def pair(draw):
    return {"prompt": chat(draw, 40), "chosen": chat(draw, 0, 60)[1:], "rejected": chat(draw, 0, 60)[1:]}


# Each has a builder of rows, and the columns that are encoded.
WORKLOADS = {
    "text prompts": (lambda draw: {"prompt": chat(draw, 40)[0]["content"]}, ()),
    "chat prompts": (lambda draw: {"prompt": chat(draw, 40)}, ()),
    "short examples": (lambda draw: {"messages": chat(draw, 8, 2)}, ("completion",)),
    "examples of three turns": (lambda draw: {"messages": chat(draw, *[30, 80] * 3)}, ("completion",)),
    "pairs": (pair, ("chosen", "rejected")),
}


def cpu_seconds():
    """Of this process and of its children that have ended."""
    return sum(os.times()[:4])


def reference(hf, rows, columns):
    """One call of transformers for each thousand rows, which is its fastest way."""
    inputs = [row["prompt"] + row[column] for row in rows for column in columns] or [row["prompt"] for row in rows]
    started = cpu_seconds()
    for at in range(0, len(inputs), BATCH):
        if isinstance(inputs[0], str):
            hf(inputs[at : at + BATCH])
        else:
            hf.apply_chat_template(inputs[at : at + BATCH], add_generation_prompt=not columns)
    return cpu_seconds() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--template", type=Path, help="a file with another chat template")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.load(MODEL)
    if arguments.template:
        tokenizer.hf.chat_template = arguments.template.read_text()
    for name, (build, columns) in WORKLOADS.items():
        draw = random.Random(0)
        with tempfile.TemporaryDirectory() as folder:
            file = write_rows(Path(folder, "rows.jsonl"), (build(draw) for _ in range(arguments.rows)))
            dataset = read_dataset(DataConfig(train=file), "train")
        survey = Survey(dataset, tokenizer, "actor", len(tokenizer.hf), not columns, [columns] if columns else [])
        began, started = time.perf_counter(), cpu_seconds()
        survey.warnings(check_rows(survey))
        wall, ours = time.perf_counter() - began, cpu_seconds() - started
        theirs = reference(tokenizer.hf, dataset.rows(range(len(dataset))), columns)
        print(f"{name}: {ours:.1f} CPU s in {wall:.1f} s, against {theirs:.1f} CPU s: {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
