"""Roles that act as if their device were small. A model's `params` say where its memory runs out."""

import gc
import weakref

import torch

import chatflow as cf
from chatflow.flow.call import current_call


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Cramped:
    """From step `since`, on `rank`, the `phases` fail in a pass of more than `limit` tokens."""

    def setup(self):
        super().setup()
        for name, module in self.model.network.named_modules():
            if name.endswith(("embed_tokens", "mlp", "ffn")):
                module.register_forward_hook(self.check)

    def check(self, module, inputs, output):
        params = self.config.params
        if output.shape[:-1].numel() <= params["limit"] or self.step < params.get("since", 0):
            return
        if self.mesh.rank != params.get("rank", 0):
            return
        if output.requires_grad and "backward" in params["phases"]:
            output.register_hook(lambda gradient: run_out())
        phase = "sample" if "generate" in current_call().name else "train" if torch.is_grad_enabled() else "score"
        if phase in params["phases"]:
            run_out()


class Policy(Cramped, cf.Policy):
    pass


class Critic(Cramped, cf.Critic):
    pass


class Reward(Cramped, cf.Reward):
    pass


class Wrapper(cf.Policy):
    """Its own code fails, after `train` has made its updates, if the budget that it began with is too high."""

    alive = weakref.WeakSet()  # noqa: RUF012

    def setup(self):
        gc.collect()
        assert self.name not in [role.name for role in self.alive], "the model that this one replaces is still held"
        self.alive.add(self)
        super().setup()
        self.budget = self.config.micro_batch_tokens

    def check(self):
        if self.step == 2 and self.budget > self.config.params["limit"]:
            try:
                run_out()
            except torch.OutOfMemoryError:
                raise ValueError("my own words") from None

    def logprobs(self, seqs):
        self.check()
        return super().logprobs(seqs)

    def train(self, loss, seqs, *, mini_batches=1, **inputs):
        super().train(loss, seqs, mini_batches=mini_batches, **inputs)
        self.check()
