"""Builds configs for tiny runs, and reads their folders."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from scripts.harness.tiny import EOS, save_tiny_classifier, save_tiny_lm

PROMPTS = [
    *("the cat", "a", "once upon a time there", "hello world", "ab ab ab", "rain in the north"),
    *("on and on", "to be or not", "the end of it", "zebra", "an old friend", "at the station"),
]
# With 300 ids, so many stop ids give completions of every length.
STOP_IDS = [EOS, *range(40, 70)]
REWARDS = '''
def letters(completions):
    """The share of ASCII letters."""
    return [sum(c.isascii() and c.isalpha() for c in text) / max(len(text), 1) for text in completions]
'''


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def merge(base, changes):
    """Mappings merge key by key, and None removes a key."""
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge(base[key], value)
        else:
            merged[key] = value
    return merged


class Shelf:
    def __init__(self, folder):
        self.folder = folder = Path(folder)
        self.lm = save_tiny_lm(folder / "lm")
        self.other_lm = save_tiny_lm(folder / "other_lm", seed=1)
        self.classifier = save_tiny_classifier(folder / "classifier")
        rows = [{"prompt": prompt, "answer": index} for index, prompt in enumerate(PROMPTS)]
        self.prompts = write_rows(folder / "prompts.jsonl", rows)
        (folder / "rewards.py").write_text(REWARDS)
        self.letters = f"{folder}/rewards.py:letters"

    def policy(self, lr=None, path=None, **settings):
        optimizer = {"optimizer": {"name": "sgd", "lr": lr, "max_grad_norm": None}} if lr else {}
        return {"role": "policy", "path": path or self.lm, **optimizer, **settings}

    def grpo(self, output_dir, **changes):
        """Trained by plain SGD, with a reference that differs from the actor, and a function as reward."""
        config = {
            "compute_flow": "grpo",
            "params": {"samples_per_prompt": 3},
            "steps": 2,
            "output_dir": str(output_dir),
            "data": {"train": self.prompts, "prompts_per_step": 4},
            "sampling": {"max_new_tokens": 8, "temperature": 0.8, "stop_ids": STOP_IDS},
            "models": {
                "actor": self.policy(lr=0.05),
                "ref": self.policy(path=self.other_lm),
                "reward": {"role": "reward", "functions": [self.letters]},
            },
        }
        return merge(config, changes)

    def ppo(self, output_dir, **changes):
        """As `grpo`, with a critic, and a classifier as reward."""
        models = {
            "critic": self.policy(lr=0.05) | {"role": "critic"},
            "reward": {"path": self.classifier, "label": "POSITIVE", "functions": None},
        }
        config = self.grpo(output_dir, compute_flow="ppo", params=None, models=models)
        return merge(merge(config, {"data": {"prompts_per_step": 5}}), changes)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def samples(run, step=None):
    rows = [row for path in sorted(Path(run, "samples").glob("*.jsonl")) for row in read_rows(path)]
    return [row for row in rows if step in (None, row["step"])]


def metrics(run):
    return read_rows(Path(run, "metrics.jsonl"))


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def exported(run):
    folders = sorted(Path(run, "export").iterdir())
    return {f"{folder.name}/{name}": value for folder in folders for name, value in weights(folder).items()}


def assert_same_update(before, actual, expected, tolerance=1e-4):
    """The two differ by at most `tolerance` of the update, in norm. A weight that `before` lacks was 0."""
    assert actual.keys() == expected.keys()
    update = torch.cat([(expected[name] - before.get(name, 0)).flatten() for name in expected]).norm()
    error = torch.cat([(actual[name] - expected[name]).flatten() for name in expected]).norm()
    assert update > 1e-3
    assert error <= tolerance * update, f"off by {error / update:.2g} of the update"


def assert_same_samples(run, other):
    ours, theirs = samples(run), samples(other)
    keys = ("step", "prompt_index", "sample_index", "completion_ids", "finish_reason", "policy_version")
    assert ours and [[row[key] for key in keys] for row in ours] == [[row[key] for key in keys] for row in theirs]


def assert_same_run(run, other, start):
    """The same samples, and the same update of every model that began as the folder `start`."""
    assert_same_samples(run, other)
    for folder in Path(other, "export").iterdir():
        assert_same_update(weights(start), weights(Path(run, "export", folder.name)), weights(folder))


def assert_identical_run(run, other):
    assert samples(run) == samples(other)
    assert [row["step"] for row in metrics(run)] == [row["step"] for row in metrics(other)]
    torch.testing.assert_close(exported(run), exported(other), rtol=0, atol=0)
