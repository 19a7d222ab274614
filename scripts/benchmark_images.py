"""Times GRPO on images in chatflow, on Ray, and in TRL's GRPOTrainer, in turn. Run it on an otherwise idle machine.

    pip install -c constraints.txt ".[benchmark]" && python scripts/benchmark_images.py

Both get the same prompts, each with a picture that no earlier step had. Both keep the vision tower frozen, and sample
exactly --new-tokens for each of a prompt's 8 completions.
"""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmark import compare, measure_trl
from grpo_workloads import Workload
from measure import run_chatflow
from PIL import Image
from write_shape_pictures import draw

PROCESSOR_KWARGS = {"do_image_splitting": False}
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe the picture."}]}]


@dataclass(frozen=True)
class ImageWorkload(Workload):
    def prompts(self, steps):
        return [QUESTION] * (steps * self.prompts_per_step)

    def pictures(self, steps, folder):
        return [folder / f"{index}.png" for index in range(steps * self.prompts_per_step)]

    def config(self, steps, seed, folder):
        config, choices = super().config(steps, seed, folder), random.Random(seed)
        for path in (paths := self.pictures(steps, folder)):
            draw(choices, choices.randint(1, 5)).save(path)
        rows = ({"prompt": QUESTION, "images": [path.name]} for path in paths)
        (folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        config["data"]["image_processor_kwargs"] = PROCESSOR_KWARGS
        config["sampling"]["stop_ids"] = []
        return config


def run_trl(workload, steps, seed, folder):
    from run_trl import train
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(workload.model, dtype="float32")
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(workload.model, padding_side="left", **PROCESSOR_KWARGS)
    rows = [{"prompt": QUESTION, "image": Image.open(path)} for path in workload.pictures(steps, folder)]
    # chatflow never samples an image's placeholder either. One that was sampled would end TRL's run.
    sampling = {"min_new_tokens": workload.new_tokens, "suppress_tokens": [model.config.image_token_id]}
    train(workload, model, rows, steps, seed, workload.trl_micro_batch, folder, processor, generation_kwargs=sampling)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM")
    parser.add_argument("--prompts", type=int, default=1, help="in a step")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2, help="in a round; the first is not timed")
    parser.add_argument("--trl-micro-batch", type=int, default=4, help="rows")
    parser.add_argument("--as-trl", nargs=2, metavar=("SEED", "FOLDER"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    workload = ImageWorkload(model, args.prompts, args.new_tokens, None, args.trl_micro_batch)
    if args.as_trl:
        return run_trl(workload, args.steps, args.as_trl[0], Path(args.as_trl[1]))

    ours, theirs = [], []
    for seed in range(args.rounds):
        print(f"round {seed + 1} of {args.rounds}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            ours.append(run_chatflow(workload.config(args.steps, seed, folder), folder))
            theirs.append(measure_trl([sys.executable, *sys.argv, "--as-trl", str(seed), folder], folder))
    compare("images", ours, theirs)


if __name__ == "__main__":
    main()
