"""Spares an encoder classifier the products of its last layer at the tokens that its head does not read."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.models.body import layers
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replaced_forwards

# These classify by the first token's state, and their layers mix tokens only through keys and values.
_FAMILIES = frozenset({"bert", "distilbert", "electra", "roberta", "xlm-roberta"})
_KEYS_AND_VALUES = frozenset({"key", "value", "k_lin", "v_lin"})


def first_token_only(classifier: Any) -> AbstractContextManager[None]:
    """Inside, the last layer's output is right at the first token alone. A pass with gradients is left as it is."""
    if classifier.config.model_type not in _FAMILIES or torch.is_grad_enabled():
        return nullcontext()
    forwards: dict[nn.Module, Forward] = {
        module: partial(_at_first_token, current_forward(module))
        for last in layers(classifier)[-1:]
        for name, module in last.named_modules()
        if type(module) is nn.Linear and _KEYS_AND_VALUES.isdisjoint(name.split("."))
    }
    return replaced_forwards(forwards, Replacer.FIRST_TOKEN_ONLY)


def _at_first_token(linear: Forward, states: Tensor) -> Tensor:
    first: Tensor = linear(states[:, :1])
    return first.repeat(1, states.shape[1], 1)
