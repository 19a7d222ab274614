"""Plain transformers, one row at a time: what the packed path must equal."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from chatflow.models.rows import TokenRow

CPU = {"device": torch.device("cpu"), "dtype": torch.float32}


def plain_lm(path):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def row(prompt, completion, gaps=()):
    mask = np.arange(len(prompt) + len(completion)) >= len(prompt)
    mask[[len(prompt) + gap for gap in gaps]] = False
    return TokenRow(np.array([*prompt, *completion], np.int64), mask)


def mixed_rows(vocabulary=300):
    """Shared and lone prompts, a gap, an unscored row, and the pad id inside a prompt and as an end."""
    generator = np.random.default_rng(0)

    def ids(count):
        return generator.integers(3, vocabulary, count).tolist()

    first, second = [*ids(4), 1, *ids(4)], ids(3)
    return [
        row(first, [*ids(6), 1]),
        row(first, ids(7)),
        row(first, ids(1)),
        row(first, ids(12), gaps=(3, 4, 5, 11)),
        row(ids(5), []),
        row(ids(1), ids(9)),
        row(second, ids(2)),
        row(second, ids(8)),
    ]


def tree_rows(seed, count=14, vocabulary=300):
    """Shuffled rows, each of which may go on from any place in an earlier one, in its prompt or its completion.

    So some rows are equal, and some are prefixes of others.
    """
    generator, sequences, rows = np.random.default_rng(seed), [], []
    for _ in range(count):
        start = sequences[generator.integers(len(sequences))] if sequences and generator.random() < 0.85 else []
        start = start[: generator.integers(len(start) + len(start) // 2 + 1)]
        sequences.append(
            start + generator.integers(3, vocabulary, generator.integers(2 * (len(start) < 2), 9)).tolist()
        )
    for index in generator.permutation(count):
        tokens = np.array(sequences[index])
        scored = np.arange(len(tokens)) >= generator.integers(1, len(tokens))
        rows.append(TokenRow(tokens, scored & (generator.random(len(tokens)) < 0.9)))
    return rows


def share_every_prefix(monkeypatch):
    """Makes rows share even one common token after their prompts, which gives the deepest trees and an exact count."""
    monkeypatch.setattr("chatflow.models.rows._FEWEST_SHARED_AFTER_PROMPT", 1)


def distinct_prefixes(rows, reads=None):
    """How many tokens the states at `reads` depend on, which by default are the rows' predictors."""
    reads = reads or [one.predictors for one in rows]
    ends = (max(read, default=-1) + 1 for read in reads)
    return len({tuple(one.tokens[: i + 1]) for one, end in zip(rows, ends, strict=True) for i in range(end)})


def count_fed_tokens(model):
    """A list that gets the number of tokens in each call of a transformers model's embedding."""
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    return fed


def plain_scores(model, rows, temperature=1.0):
    """The log-prob and entropy at each scored token."""
    logprobs, entropies = [], []
    for one in rows:
        tokens, mask = torch.from_numpy(one.tokens), torch.from_numpy(one.mask)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        distribution = torch.distributions.Categorical(logits=logits.float() / temperature)
        logprobs.append(distribution.log_prob(tokens[1:])[mask[1:]])
        entropies.append(distribution.entropy()[mask[1:]])
    return torch.cat(logprobs), torch.cat(entropies)


def weighted(values):
    """A loss in which each entry counts differently."""
    return (values * torch.linspace(-1, 2, values.numel()).view(values.shape)).sum()


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=1e-4)


def assert_same_gradients(ours, theirs):
    expected = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    given = dict(ours.named_parameters())
    scale = torch.cat([grad.flatten() for grad in expected.values()]).abs().max()
    assert scale > 0
    for name, grad in expected.items():
        assert (given[name].grad - grad).abs().max() <= 1e-4 * max(grad.abs().max(), 0.01 * scale), name
