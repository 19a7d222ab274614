"""A user's program, which reads each attribute of a role and each field of a sequence that the manual names."""

import chatflow as cf
from chatflow import losses, ops


class Actor(cf.Policy):
    @cf.method
    def describe(self, seqs):
        assert (self.name, self.step, self.config.micro_batch_tokens > 0, self.run_config.steps) == (
            "actor",
            1,
            True,
            1,
        )
        assert (self.mesh.rank, self.mesh.size, self.mesh.device.type in ("cpu", "cuda")) == (0, 1, True)
        assert all(map(callable, (self.mesh.sum, self.mesh.max, self.mesh.barrier)))
        assert self.model is not None and self.trainer is not None and self.tokenizer is not None
        assert not self.weights_in_engine
        return [0.0 for _ in self.logprobs(seqs)]


def reward(
    prompts, completions, completion_ids, prompt_ids, prompt_index, finish_reason, trainer_state, log_metric, log_extra
):
    return [{"score": len(text), "reason": "Its length."} for text in completions]


@cf.op(scope="row")
def read(*fields):
    return 0.0


def flow(models, batch):
    seqs = models.actor.generate(batch, n=2)
    score, top = models.reward.score(seqs), models.ref.top_logprobs(seqs, 2)
    total = read(
        *(seqs.prompt, seqs.prompt_index, seqs.sample_index, seqs.text, seqs.raw_text, seqs.raw_prompt, seqs.tokens),
        *(seqs.mask, seqs.length, seqs.prompt_ids, seqs.completion_ids, seqs.logprobs, seqs.finish_reason),
        *(seqs.sampled_by, seqs.policy_version, seqs.token_versions),
        *(score.parts, score.weights, score.numbers, score.reasons, top.ids, top.logprobs, top.chosen),
        models.actor.describe(seqs),
    )
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(score), old=seqs.logprobs)
    return {"total": total}
