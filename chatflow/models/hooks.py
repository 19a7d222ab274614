"""How the packed path enters an unmodified transformers model, for the length of one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from chatflow.kernels.delta_rule import DeltaInputs
from chatflow.parallel.decoder import Decoder

_IMPLEMENTATION = "chatflow"
# Arguments that reach an attention function without changing what it computes. The window is read from
# the mask, as transformers' own eager attention does.
_INERT = frozenset({"position_ids", "use_cache", "sliding_window", "output_attentions", "output_router_logits"})


class Unsupported(Exception):
    """The model does something that the packed path cannot reproduce."""


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer turns queries and keys into attention scores."""

    scale: float
    window: int | None = None
    """A query sees this many tokens, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = field(default=None, compare=False)
    """[query heads]: the score of one more key, which every query sees and whose value is 0."""


Attend = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""Query, key and value as [1, heads, tokens, width] -> [1, tokens, heads, width]."""


class Recurrence(Protocol):
    """The two parts of a Gated DeltaNet layer in which tokens meet. Each such layer calls both, in this order."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolves each channel of [tokens, channels] with the earlier tokens of its row, by [channels, taps]."""

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """What each token reads from the state of its row, as [tokens, value heads, value width]."""


@dataclass(frozen=True)
class CausalMask:
    """A description of a mask, in place of its tensor. A model that edits it fails, and so takes the padded path."""

    window: int | None


@dataclass(frozen=True, eq=False)
class PassImages:
    """The features of the image tokens of one pass."""

    decoder: Decoder
    places: Tensor
    """Where the tokens are, ascending."""
    embeddings: Tensor
    """[image tokens, width]."""
    deeper: Sequence[Tensor] = ()
    """Likewise, what is added to the outputs of the first layers."""

    def run(self, input_ids: Tensor, **arguments: Any) -> Any:
        """Calls the decoder. Its modules run in the order that they have on text, as ZeRO-3 needs."""
        if self.deeper:
            is_image = torch.zeros_like(input_ids, dtype=torch.bool).index_fill_(1, self.places, True)
            arguments |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": self.deeper}
        text_ids = input_ids.index_fill(1, self.places, 0)  # a placeholder may lie beyond the embedding's table
        with self.decoder.embedding.register_forward_hook(self._with_features):
            return self.decoder.module(input_ids=text_ids, **arguments)

    def _with_features(self, _embedding: nn.Module, _ids: object, text: Tensor) -> Tensor:
        return text.index_copy(1, self.places, self.embeddings.to(text)[None])


def run_packed(
    body: Any,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    recurrence: Recurrence | None = None,
    images: PassImages | None = None,
) -> Tensor:
    """The last hidden states of a flat run of tokens. Call it under `routed_attention`.

    A hybrid also needs a `recurrence`, and the replacements of `delta_net_forwards`. `positions` are [tokens], or
    [3, tokens] for the time, height and width of a multimodal RoPE.
    """
    # Without a mask, transformers would search the positions for packed rows, with a host sync.
    arguments: dict[str, Any] = {"attention_mask": torch.ones_like(tokens[None], dtype=torch.bool)}
    if recurrence:  # a hybrid would search that mask for padding, so it is given each layer's
        masks = {"full_attention": CausalMask(None), "linear_attention": None}
        arguments = {"attention_mask": masks, "chatflow_recurrence": recurrence}
    output = (images.run if images else body)(
        input_ids=tokens[None],
        position_ids=positions.unsqueeze(-2),
        use_cache=False,
        chatflow_attend=attend,
        **arguments,
    )
    states: Tensor = output.last_hidden_state[0]
    return states


def routed_attention(model: Any) -> AbstractContextManager[None]:
    """Sends the model's attention to the `attend` that `run_packed` was given."""
    return attention_implementation(model, _IMPLEMENTATION)


@contextmanager
def attention_implementation(model: Any, name: str) -> Iterator[None]:
    """Inside, the model uses the attention that transformers knows by this name."""
    config = model.config.get_text_config()
    original = config._attn_implementation
    config._attn_implementation = {"": name}
    try:
        yield
    finally:
        config._attn_implementation = {"": original}


def _mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> CausalMask | str:
    """The mask, or why it is not supported. That is no error yet: models make masks that no layer uses."""
    if use_vmap:
        return "its attention mask has an overlay"
    # One query, placed where a window and a chunk of the same size differ.
    query = local_size or 2**20
    keys, zero = torch.tensor([0, 1, query, query + 1]), torch.tensor(0)
    if mask_function(zero, zero, torch.tensor(query), keys).tolist() != [not local_size, True, True, False]:
        return "its attention is neither causal nor a sliding window"
    return CausalMask(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    chatflow_attend: Attend | None = None,
    chatflow_recurrence: Recurrence | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, str):
        raise Unsupported(attention_mask)
    if chatflow_attend is None or not isinstance(attention_mask, CausalMask):
        raise Unsupported("its layers do not pass their arguments on to the attention function")
    if unknown := [name for name, given in others.items() if given is not None and name not in _INERT]:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return chatflow_attend(query, key, value, AttentionOptions(scale, attention_mask.window, softcap, s_aux)), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
