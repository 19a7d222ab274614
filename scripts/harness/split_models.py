"""Samples from a model that is split over ranks and updates it, and compares both with plain transformers."""

from typing import NamedTuple

import torch

from chatflow import losses
from chatflow.data.batch import ids_of
from chatflow.models.vision.loading import names_set_aside
from scripts.harness.driven_roles import SGD, TEMPERATURE, DrivenRole


class Comparison(NamedTuple):
    logprob_gap: float
    """The most by which the sampler's log-prob of a token differs from that of transformers."""
    update_error: float
    """As a share of the norm of transformers' update."""
    held: float
    """The share of the model's weights that the first rank holds."""
    tokens: list[list[int]]


def compare_with_plain(mesh, path, **settings):
    """One clipped SGD step on the model's own samples. Only rank 0 gives a `Comparison`, and there is one replica."""
    driven = DrivenRole(mesh, "policy", str(path), **{"optimizer": SGD, "micro_batch_tokens": 256} | settings)
    seqs = driven.call(1, "generate", driven.prompts(2), 2, max_new_tokens=3)
    driven.call(1, "train", losses.nll, seqs, rows=ids_of(seqs))
    ours = driven.weights()
    if mesh.rank:
        return None
    network = driven.role.model.network
    plain = type(network.model).from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()
    logprobs = torch.cat([_logprobs(plain, *row) for row in zip(seqs["tokens"], seqs["mask"], strict=True)])
    logprobs.mean().neg().backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), SGD["max_grad_norm"])
    frozen_tower = names_set_aside(network.model)
    trained = {name: weight for name, weight in plain.named_parameters() if not name.startswith(frozen_tower)}
    errors, updates = [], []
    for name, weight in trained.items():
        update = torch.zeros_like(weight) if weight.grad is None else -SGD["lr"] * weight.grad
        errors.append((ours[name] - (weight.detach() + update)).flatten())
        updates.append(update.flatten())
    sampled = torch.cat([torch.as_tensor(row) for row in seqs["logprobs"]])
    return Comparison(
        float((sampled - logprobs.detach()).abs().max()),
        float(torch.cat(errors).norm() / torch.cat(updates).norm()),
        sum(parameter.numel() for parameter in network.parameters()) / sum(map(torch.numel, trained.values())),
        [tokens.tolist() for tokens in seqs["tokens"]],
    )


def _logprobs(model, tokens, mask):
    tokens, mask = torch.tensor(tokens), torch.tensor(mask)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1] / TEMPERATURE
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[mask[1:], 0]
