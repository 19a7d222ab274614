"""Finds out, at load, which path reproduces a model: by its structure, then by a few tiny passes."""

import inspect
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chatflow.models.body import Body, layers
from chatflow.models.head import Head
from chatflow.models.hooks import Unsupported
from chatflow.models.info import context_length, is_known_by_name
from chatflow.models.lazy import streamed
from chatflow.models.memory import is_out_of_memory
from chatflow.models.packed.delta_net import delta_nets
from chatflow.models.packed.support import layer_types, why_padded
from chatflow.models.rows import TokenRow
from chatflow.models.stacked import first_expert_only
from chatflow.parallel.forwards import Replacer, replaced_forwards
from chatflow.records.errors import Refused

log = logging.getLogger("chatflow")

_DEVICE_FAILURE = re.compile(r"CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS", re.IGNORECASE)


@contextmanager
def probing(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Inside, a model whose weights are still in its files can be probed on `device`, a layer at a time.

    In a family that is known by name only the kernels are in doubt. It runs two layers of each kind and no head, so
    that a rank which will hold a part of a large model does not read all of it.
    """
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    blocks = layers(model) or [block for members in lists for block in members]
    skipped = []
    if is_known_by_name(model.config):
        seen = Counter[str]()
        for block, kind in zip(blocks, getattr(model.config, "layer_types", None) or [""] * len(blocks), strict=False):
            seen[kind] += 1
            skipped += [block] * (seen[kind] > 2)
        skipped += [head] if (head := model.get_output_embeddings()) is not None else []
    identities = dict.fromkeys(skipped, lambda states, **_: states)
    with (
        first_expert_only(model),
        streamed(model, blocks, device, dtype, skipped),
        replaced_forwards(identities, Replacer.PROBE),
    ):
        yield


def is_device_failure(error: Exception) -> bool:
    """Whether the device failed or memory ran out. That says nothing of the model, so a probe lets it through."""
    failed = isinstance(error, torch.AcceleratorError) or bool(_DEVICE_FAILURE.search(str(error)))
    return failed or is_out_of_memory(error)


def probe_rows(model: Any, lengths: tuple[int, ...] = (8, 8, 8)) -> list[TokenRow]:
    """Rows of seeded tokens. All but the first share a prompt."""
    config = model.config.get_text_config()
    length = min(max(lengths), context_length(config) or max(lengths))
    tokens = np.random.default_rng(0).integers(config.vocab_size // 8, config.vocab_size // 2, (3, length))
    tokens[2, :3] = tokens[1, :3]
    return [TokenRow(row[:n], np.arange(length)[:n] >= 3) for row, n in zip(tokens, lengths, strict=True)]


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether the rows are equal up to the rounding of a model in `dtype`."""
    if ours.shape != theirs.shape:
        return False
    errors = (ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1).mean()
    # A trained model magnifies rounding a hundredfold at the odd token. A wrong path spoils many tokens.
    usual, worst = (1e-4, 1e-2) if dtype == torch.float32 else (0.1, 1.0)
    return bool(errors.quantile(0.85) <= usual and errors.max() <= worst)


@torch.no_grad()
def choose_body(model: Any) -> Body:
    """The model without its head, on the packed path if that is exact."""
    body = Body(model.base_model, packed=True)
    if obstacle := find_obstacle(body):
        return padded_body(body, model, obstacle)
    return body


@torch.no_grad()
def padded_body(body: Body, model: Any, reason: str) -> Body:
    """`body` on the padded path, which is right only if no token sees a later one."""
    body = replace(body, packed=False)
    rows = probe_rows(model)
    early = [np.arange(4)] * len(rows)
    starts = [TokenRow(row.tokens[:4], row.mask[:4]) for row in rows]
    alone = torch.cat([body.states([row], early[:1]) for row in starts])
    if not agree(body.states([starts[0], *rows[1:]], early), alone, model.dtype):
        raise Refused(
            f"{model.name_or_path}: the output at a token depends on later tokens or on other rows, "
            "so this is no causal language model; choose a decoder"
        )
    log.warning("%s takes the padded path, which is slower: %s", model.name_or_path, reason)
    return body


@torch.no_grad()
def find_obstacle(body: Body) -> str | None:
    """Why the packed path cannot reproduce this model, or None if it can."""
    module = body.module
    if reason := why_padded(module.config):
        return reason
    recurrent = delta_nets(module)
    if not recurrent and "linear_attention" in layer_types(module.config):
        return "it has layers of type linear_attention"
    if sum(isinstance(part, nn.Conv1d) for part in module.modules()) > len(recurrent):
        return "it has convolutional layers"
    if not module._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if "position_ids" not in inspect.signature(module.forward).parameters:
        return "it takes no positions"
    rows = probe_rows(module)
    reads = [np.arange(len(row.tokens)) for row in rows]
    try:
        ours, theirs = body.states(rows, reads), replace(body, packed=False).states(rows, reads)
    except Unsupported as error:
        return str(error)
    except Exception as error:  # the model's own code, which may fail in any way on a packed input
        if is_device_failure(error):
            raise
        return f"it fails on packed rows ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    # On a GPU, transformers' Gated DeltaNet may call fla's kernels, which round their operands in any dtype.
    rounding = torch.bfloat16 if recurrent and module.device.type != "cpu" else module.dtype
    return None if agree(ours, theirs, rounding) else "packed rows change its output"


@torch.no_grad()
def find_head(model: Any) -> Head | None:
    """Measures what the model does around its last linear layer. None if `Head` cannot express it."""
    linear = model.get_output_embeddings()
    if type(linear) is not nn.Linear or model.base_model is model:
        return None
    # Real logits could be too small to show a cap, so the layer's output is replaced by a known ramp.
    ramp = torch.linspace(-100, 100, linear.out_features, device=model.device)
    ramp[:2] = torch.tensor([2.0**-10, 2.0**30])
    given = []

    def forward(states: Tensor) -> Tensor:
        given.append(states)
        return ramp.expand(*states.shape[:-1], -1).clone()

    tokens = torch.from_numpy(probe_rows(model)[0].tokens[None, :2]).to(model.device)
    with replaced_forwards({linear: forward}, Replacer.PROBE):
        logits = model(input_ids=tokens, use_cache=False).logits[0, -1].float()
    states = getattr(model.base_model(input_ids=tokens, use_cache=False), "last_hidden_state", None)
    if len(given) != 1 or states is None or logits.shape != ramp.shape:
        return None
    scale, top = float(logits[0] / ramp[0]), float(logits[1])
    head = Head(scale, softcap=top if top < 0.5 * scale * float(ramp[1]) else None)
    exact = torch.allclose(head.finish(ramp.clone()), logits, rtol=1e-5, atol=1e-5)
    return head if exact and torch.equal(given[0], states.to(given[0].dtype)) else None
