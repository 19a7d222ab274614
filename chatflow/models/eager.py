"""Corrects transformers' own attention on the padded path, for the length of one call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.models.hooks import attention_implementation


@contextmanager
def exact_attention(model: Any) -> Iterator[None]:
    """Inside, the model applies its soft cap, and its eager attention computes scores in float32 as kernels do."""
    config = model.config.get_text_config()
    with ExitStack() as stack:
        if config._attn_implementation == "sdpa" and getattr(config, "attn_logit_softcapping", None):
            # transformers 5.17 chooses SDPA for Gemma 2, and leaves the cap out there.
            stack.enter_context(attention_implementation(model, "eager"))
        if config._attn_implementation == "eager" and model.dtype != torch.float32:
            # transformers has no registry for eager attention: each architecture's file has a function of its own.
            for name in {type(part).__module__ for part in model.modules()}:
                source = sys.modules.get(name)
                if eager := getattr(source, "eager_attention_forward", None):
                    vars(source)["eager_attention_forward"] = partial(_in_float32, eager)
                    stack.callback(setattr, source, "eager_attention_forward", eager)
        yield


def _in_float32(
    eager: Callable[..., Any], module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    output, *others = eager(module, query.float(), key.float(), value.float(), *args, **kwargs)
    return output.to(value.dtype), *others
