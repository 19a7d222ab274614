"""Stand-ins that sleep where a model or a reward would compute."""

import time

import numpy as np
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import chatflow as cf
from chatflow.roles.generator import Generator
from chatflow.roles.trainer import Counters
from chatflow.rollout.engine import SamplingEngine
from chatflow.tokenization.tokenizer import Tokenizer

SLOTS, PASS_SECONDS = 16, 0.06  # a replica decodes so many rows at once, and a pass takes the same for fewer
TRAIN_SECONDS = 0.002  # a token, on one device
MEDIAN_TOKENS, MEDIAN_REWARD_SECONDS = 24, 0.2  # both log-normal, with a sigma of 1
END = 0


def two_token_tokenizer():
    """Reads any text as the one token 1, and ends a completion at `END`."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": END, "a": 1}, unk_token="a"))
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"))


class SleepingEngine(SamplingEngine):
    def decode(self, rows, go_on):
        time.sleep(PASS_SECONDS)
        for row in [row for row in rows if row.remaining_tokens][:SLOTS]:
            length = MEDIAN_TOKENS * np.random.default_rng(row.stream.bit_generator.seed_seq).lognormal()
            row.add(END if len(row.tokens) + 1 >= length else 1, 0.0)


class SleepingPolicy(cf.Role):
    """The built-in policy's generator, without a model. It implements `Interruptible` and `WeightSync`."""

    def setup(self):
        self.counters, replica, tokenizer = Counters(), self.mesh.replica_cpu, two_token_tokenizer()
        self.generator = Generator(
            self.name, self.run_config, lambda: tokenizer, SleepingEngine(), replica, self.counters
        )

    @cf.method
    def generate(self, batch, n=1):
        return self.generator.generate(batch, n)

    @cf.method(writes=True)
    def train(self, loss, seqs, *, mini_batches=1, epochs=1, entropy_coef=0.0, **inputs):
        cf.log("staleness", [self.counters.version - version for version in seqs["policy_version"]])
        time.sleep(TRAIN_SECONDS * sum(seqs["length"]))
        self.counters.version += 1

    def begin_rollouts(self, key, /, *args, **kwargs):
        self.generator.begin(key, *args, **kwargs)

    def advance_rollouts(self, seconds):
        self.generator.advance(seconds)

    def unfinished_rollouts(self):
        return self.generator.unfinished()

    def collect_rollouts(self, key):
        return self.generator.collect(key)

    def abandon_rollouts(self):
        self.generator.abandon()

    def named_weights(self):
        yield "weight", torch.zeros(1024)

    def load_weights(self, weights, mix=1.0):
        list(weights)

    def sync_state(self):
        return {"version": self.counters.version}

    def load_sync_state(self, state):
        self.counters.version = state["version"]


def long_tailed_reward(completion_ids):
    time.sleep(MEDIAN_REWARD_SECONDS * np.random.default_rng(list(map(len, completion_ids))).lognormal())
    return [float(len(ids)) for ids in completion_ids]


def slow_reward(completions, seconds):
    time.sleep(seconds)
    return [0.0] * len(completions)
