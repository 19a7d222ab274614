"""The user's side of the soak test: a flow, a stand-in policy, an environment and a reward.

The policy counts in integers, so no rounding can change a sample. Files in `switches` make things go wrong.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

import chatflow as cf
from chatflow import losses, ops
from chatflow.roles.generator import Generator
from chatflow.rollout.engine import SamplingEngine

WORDS, FIRST_WORD = 16, 70  # the ids that it samples
MODULUS = 1009  # keeps the weights small, so that every update goes on changing the samples


class CountingEngine(SamplingEngine):
    """Samples a word in proportion to its count after the previous word."""

    def __init__(self, role):
        super().__init__()
        self.role = role

    def decode(self, rows, go_on):
        bounds = (self.role.counts + 1).cumsum(1).numpy()
        for row in rows:
            while row.remaining_tokens:
                upper = bounds[(row.tokens or row.prompt)[-1] % WORDS]
                row.add(FIRST_WORD + int(upper.searchsorted(row.stream.integers(upper[-1]), "right")), -1.0)


class CountingPolicy(cf.Policy):
    """The built-in policy's tokenizer, episodes and samples, around a table of counts in place of a network."""

    def _load(self):
        self.counts = torch.zeros(WORDS, WORDS, dtype=torch.int64)
        self.generator = Generator(
            self.name,
            self.run_config,
            lambda: self.tokenizer,
            CountingEngine(self),
            self.mesh.replica_cpu,
            self.counters,
        )

    def logprobs(self, seqs):
        return [torch.full((length,), -1.5) for length in seqs["length"]]

    def train(self, loss, seqs, *, advantages, **inputs):
        room = Path(self.config.params["switches"], "room")
        is_last_rank = self.mesh.rank == self.mesh.size - 1
        if is_last_rank and room.exists() and self.config.micro_batch_tokens > int(room.read_text()):
            raise torch.OutOfMemoryError("simulated")
        change = [0] * WORDS**2
        for ids, advantage in zip(seqs["completion_ids"], advantages.tolist(), strict=True):
            for before, word in zip(ids[:-1] % WORDS, ids[1:] % WORDS, strict=True):
                change[before * WORDS + word] += 2 if advantage > 0 else 1
        self.counts = (self.counts + torch.tensor(self.mesh.sum(change)).long().view(WORDS, WORDS)) % MODULUS
        self.counters.version += 1

    def apply_budgets(self):
        """`train` reads its budget from the config each time."""

    def state_dict(self):
        return {"counts": self.counts, "version": self.counters.version}

    def load_state_dict(self, state):
        self.counts, self.counters.version = state["counts"].clone(), state["version"]

    def export(self, folder):
        if folder:
            save_file({"counts": self.counts}, folder / "model.safetensors")


class TwoTurns(cf.Env):
    def start(self, row):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return "go on" if self.turns < 2 else None, sum(text.encode()) % 3


def judge(completion_ids, held_out, switches):
    if Path(switches, "dead reward").exists():
        return [None] * len(completion_ids)
    if held_out[0] and Path(switches, "failing evaluation").exists():
        raise ConnectionError("simulated")
    return [sum(ids) % 5 for ids in completion_ids]


def compute_flow(models, batch):
    seqs = models.actor.generate(batch, n=4, env=TwoTurns)
    ref = models.ref.logprobs(seqs)
    advantages = ops.group_advantages(models.reward.score(seqs))
    models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs, ref=ref)
