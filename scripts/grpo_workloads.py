"""The GRPO workloads of the benchmarks."""

import json
from dataclasses import dataclass
from pathlib import Path

from workloads import chat_prompts

SAMPLES, KL_COEF, LR = 8, 0.04, 1e-6
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass(frozen=True)
class Workload:
    model: str
    prompts_per_step: int
    new_tokens: int
    classifier: str | None
    trl_micro_batch: int  # TRL's fastest on 2 cores

    def prompts(self, steps):
        if self.classifier is None:
            return chat_prompts(steps * self.prompts_per_step)
        lines = (Path(__file__).parent.parent / "configs/sentiment/train.jsonl").read_text().splitlines()
        return [json.loads(lines[7 * i % len(lines)])["prompt"] for i in range(steps * self.prompts_per_step)]

    def config(self, steps, seed, folder):
        rows = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in self.prompts(steps))
        (folder / "prompts.jsonl").write_text(rows)
        reward = (
            {"path": self.classifier, "label": "POSITIVE"}
            if self.classifier
            else {"functions": [f"{__file__}:variety"]}
        )
        return {
            "compute_flow": "grpo",
            "params": {"samples_per_prompt": SAMPLES, "kl_coef": KL_COEF},
            "steps": steps,
            "seed": seed,
            "data": {"train": "prompts.jsonl", "prompts_per_step": self.prompts_per_step, "shuffle": False},
            "sampling": {"max_new_tokens": self.new_tokens},
            "models": {
                "actor": {"role": "policy", "path": self.model, "optimizer": {"lr": LR}},
                "ref": {"role": "policy", "path": self.model},
                "reward": {"role": "reward", **reward},
            },
        }


WORKLOADS = {
    "chat": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 96, None, trl_micro_batch=2),
    "sentiment": Workload("distilbert/distilgpt2", 4, 24, CLASSIFIER, trl_micro_batch=8),
}


def variety(completion_ids, **_):
    """The rule reward: the share of a completion's tokens that are distinct."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]
