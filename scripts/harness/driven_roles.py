"""Drives one role by hand on a rank of any mesh, with no scheduler and no Ray."""

import math
from collections import defaultdict

import torch

from chatflow import losses
from chatflow.config.schema import Config
from chatflow.data.batch import from_records, ids_of
from chatflow.flow.call import Call, running
from chatflow.flow.role import RankContext
from chatflow.records.header import add_metric_sums
from chatflow.roles.registry import role_class
from scripts.harness.runs import PROMPTS, STOP_IDS

SGD = {"name": "sgd", "lr": 0.1, "max_grad_norm": 0.5}
TEMPERATURE = 0.8
# Of two replicas, one has fewer prompts in step 1 and none in step 2.
PROMPTS_BY_STEP = {1: range(5), 2: range(5, 6), 3: range(6, 10)}


class DrivenRole:
    def __init__(self, mesh, role, path, run=(), **settings):
        model = {"role": role, "path": path, "micro_batch_tokens": 24, "dtype": "float32", **settings}
        sampling = {"max_new_tokens": 6, "temperature": TEMPERATURE, "stop_ids": STOP_IDS}
        config = Config(
            steps=9, output_dir="-", data={"train": "-"}, sampling=sampling, models={"it": model}, **dict(run)
        )
        self.role = role_class("it", config.models["it"])(RankContext("it", config, mesh))
        self.mesh, self.metrics, self.outputs = mesh, defaultdict(dict), {}
        with running(Call("setup", 0)):
            self.role.setup()

    def call(self, step, method, *args, rows=(), evaluating=False, **kwargs):
        columns = frozenset(name for name, value in kwargs.items() if isinstance(value, list))
        with running(call := Call(method, step, evaluating, (tuple(rows),), columns)):
            result = getattr(self.role, method)(*args, **kwargs)
        add_metric_sums(self.metrics[step], call.metrics.items())
        return result

    def prompts(self, step):
        own = PROMPTS_BY_STEP[step][self.mesh.dp_rank :: self.mesh.dp_size]
        shared = {"_epoch": 0, "chosen": " was good", "rejected": " went on and on"}
        return from_records([(i,) for i in own], [{"prompt": PROMPTS[i], "prompt_index": i, **shared} for i in own])

    def step(self, step):
        """What a step of RLHF asks of this role. `outputs` gets each row's results."""
        kind, prompts = self.role.config.role, self.prompts(step)
        if kind == "policy":
            seqs = self.call(step, "generate", prompts, 3)
            scores = self.call(step, "logprobs", seqs)
            advantages = [float(tokens.sum() % 5 - 2) for tokens in seqs["tokens"]]
            loss, inputs = losses.clip, {"advantages": advantages, "old": scores, "entropy_coef": 0.05}
        else:
            seqs = self.call(step, "encode", prompts, "chosen", "rejected")
            scores = self.call(step, "values" if kind == "critic" else "score", seqs)
            returns = [torch.linspace(-1, 2, length) for length in seqs["length"]]
            loss, inputs = (losses.value, {"returns": returns}) if kind == "critic" else (losses.pairwise, {})
        for row, tokens, score in zip(ids_of(seqs), seqs["tokens"], scores, strict=True):
            self.outputs[step, row] = torch.tensor(tokens), score
        if self.role.config.optimizer:
            self.call(step, "train", loss, seqs, rows=ids_of(seqs), **inputs)

    def distill(self, step):
        """A policy's update towards its own likeliest tokens, in the reverse order."""
        seqs = self.call(step, "encode", self.prompts(step), "chosen", "rejected")
        top = self.call(step, "top_logprobs", seqs, 5)
        for row, ids, logprobs in zip(ids_of(seqs), top["ids"], top["logprobs"], strict=True):
            self.outputs[step, (*row, -1)] = ids, logprobs
        teacher = [logprobs.flip(1) for logprobs in top["logprobs"]]
        self.call(step, "train", losses.top_k_kl, seqs, rows=ids_of(seqs), ids=top["ids"], teacher=teacher)

    def spoil(self, step):
        """Whether a policy skipped an update whose gradient is not finite on the first replica."""
        seqs = self.call(step, "encode", self.prompts(1), "chosen")
        advantages = [-math.inf if self.mesh.dp_rank == 0 else 1.0] * len(seqs)
        old = [torch.full([length], -5.0) for length in seqs["length"]]
        self.call(step, "train", losses.clip, seqs, rows=ids_of(seqs), advantages=advantages, old=old)
        del self.metrics[step]
        return self.role.counters.skipped_in_a_row == 1

    def weights(self):
        return {name: weight.to("cpu", copy=True) for name, weight in self.role.named_weights()}

    def report(self):
        return {"outputs": self.outputs, "metrics": dict(self.metrics), "weights": self.weights()}


def combined(reports, replica_size):
    """The ranks' reports as one, taken as the driver does: from the first rank of each replica."""
    outputs, metrics = {}, defaultdict(dict)
    for report in reports[::replica_size]:
        outputs |= report["outputs"]
        for step, metric_sums in report["metrics"].items():
            add_metric_sums(metrics[step], metric_sums.items())
    values = {(step, name): metric_sum.value for step in metrics for name, metric_sum in metrics[step].items()}
    return {**reports[0], "outputs": outputs, "metrics": values}
