"""Runs a transformers model on rows, packed or padded, and returns the states that are wanted."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from chatflow.models.eager import exact_attention
from chatflow.models.fused import fused
from chatflow.models.hooks import Attend, routed_attention, run_packed
from chatflow.models.info import context_length, is_hybrid
from chatflow.models.packed.attention import PackedAttention
from chatflow.models.packed.context_attention import ContextAttention
from chatflow.models.packed.delta_net import delta_net_forwards
from chatflow.models.packed.packing import pack, token_places
from chatflow.models.packed.recurrence import PackedRecurrence
from chatflow.models.packed.support import rope_switch
from chatflow.models.precision import float32_output
from chatflow.models.routers import Routers
from chatflow.models.rows import Reads, TokenRow, needed_tokens
from chatflow.models.vision.attention import BidirectionalAttention
from chatflow.models.vision.packed import own_parts, packed_positions
from chatflow.models.vision.vision import Vision
from chatflow.parallel.context import ReadShare, TokenShare, own_place
from chatflow.parallel.forwards import Replacer, current_forward, replaced_forwards
from chatflow.parallel.mesh import Axis
from chatflow.records.errors import Refused


def layers(model: nn.Module) -> list[nn.Module]:
    """The modules that activation checkpointing recomputes."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def pad(rows: Sequence[TokenRow], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    """Model inputs padded on the right, where padding moves no position."""
    lengths = np.array([len(row.tokens) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(real.shape, pad_id)
    tokens[real] = np.concatenate([row.tokens for row in rows])
    inputs = {"input_ids": tokens, "attention_mask": real.astype(np.int64)}
    return {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}


@dataclass(frozen=True)
class Body:
    """The layers of a transformers model below its head, with the path on which they take rows.

    Every call runs the same modules in the same order, whatever its rows, as ZeRO-3 needs."""

    module: Any
    """A transformers model."""
    packed: bool
    checkpointing: bool = False
    output: str = "last_hidden_state"
    """The field of the module's output that the padded path reads."""
    sends_forward: bool = False
    """Whether this is a pipeline stage before the last, which gives the state of every packed token."""
    context: Axis = field(default_factory=Axis)
    """The ranks that share the packed tokens. Each gives the states of its own, as `read_share` tells."""
    routers: Routers | None = None
    """None unless the model is a mixture of experts."""
    vision: Vision | None = None

    def states(self, rows: Sequence[TokenRow], reads: Reads) -> Tensor:
        """[reads, width]: the output at each row's `reads`, which ascend."""
        longest, context = max(len(row.tokens) for row in rows), context_length(self.module.config)
        if context is not None and longest > context:
            raise Refused(
                f"{self.module.name_or_path}: a row has {longest} tokens and the model's context is "
                f"{context}; lower data.max_prompt_tokens or sampling.max_new_tokens"
            )
        if self.vision is None and any(row.images for row in rows):
            raise Refused(f"{self.module.name_or_path}: a row has images, and this model reads only text")
        with self.running():
            return self._packed(rows, reads) if self.packed else self._padded(rows, reads)

    def read_share(self, rows: Sequence[TokenRow], reads: Reads) -> ReadShare:
        """Which of the states at `reads` this rank's `states` gives."""
        return ReadShare(self.context, pack(rows, reads).reads) if self.context.size > 1 else ReadShare()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Adapts the model for one forward pass."""
        # transformers' own checkpointing needs training mode, and so dropout.
        recomputed = layers(self.module) if self.checkpointing and torch.is_grad_enabled() else []
        forwards = {
            layer: partial(
                checkpoint,
                current_forward(layer),
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=partial(self._checkpoint_contexts, layer),
            )
            for layer in recomputed
        }
        with self._adapted(self.module), replaced_forwards(forwards, Replacer.ACTIVATION_CHECKPOINTING):
            yield

    def _checkpoint_contexts(self, layer: nn.Module) -> tuple[Any, Any]:
        routed = self.routers.recomputing(layer) if self.routers else nullcontext()
        return nullcontext(), self._recomputing(layer, routed)

    @contextmanager
    def _recomputing(self, layer: nn.Module, routed: AbstractContextManager[None]) -> Iterator[None]:
        with self._adapted(layer), routed:
            yield

    def routing_padded(self, rows: Sequence[TokenRow], reads: Reads) -> AbstractContextManager[None]:
        """Surrounds a pass over rows that are padded on the right, and tells the routers of its tokens."""
        if not (self.routers and self.routers.follows(rows)):
            return nullcontext()
        longest = max(len(row.tokens) for row in rows)
        places = [i * longest + np.arange(len(needed)) for i, needed in enumerate(needed_tokens(rows, reads))]
        return self.routers.passing(rows, places, len(rows) * longest, self.module.device)

    def _routing_packed(self, rows: Sequence[TokenRow], reads: Reads, size: int) -> AbstractContextManager[None]:
        """Likewise for packed rows, of whose tokens this rank runs `size`."""
        if not (self.routers and self.routers.follows(rows)):
            return nullcontext()
        places = [own_place(each, self.context) for each in token_places(rows, reads)]
        return self.routers.passing(rows, places, size, self.module.device)

    @contextmanager
    def _adapted(self, root: nn.Module) -> Iterator[None]:
        attention = routed_attention if self.packed else exact_attention
        recurrent = delta_net_forwards(root) if self.packed and is_hybrid(self.module.config) else {}
        with attention(self.module), fused(root), replaced_forwards(recurrent, Replacer.PACKED_RECURRENCE):
            yield

    def _packed(self, rows: Sequence[TokenRow], reads: Reads) -> Tensor:
        packing, device = pack(rows, reads), self.module.device
        rope = packed_positions(self.vision, packing, rows) if self.vision else packing.positions
        arrays = packing.tokens, rope, packing.reads
        attend: Attend = PackedAttention(packing, device, self.checkpointing)
        if self.vision and self.vision.attends_both_ways and packing.images:
            attend = BidirectionalAttention(attend, packing.images, device)
        if self.context.size > 1:
            share = TokenShare(len(packing.tokens), self.context, device)
            arrays = share.own(packing.tokens), share.own(rope), share.own_places(packing.reads)
            attend = ContextAttention(attend, share)
        tokens, positions, wanted = (torch.from_numpy(array).to(device) for array in arrays)
        recurrence = PackedRecurrence(packing, device) if is_hybrid(self.module.config) else None
        images = self.vision.pass_images(own_parts(packing, self.context)) if self.vision else None
        with self._routing_packed(rows, reads, len(tokens)):
            module = self.vision.decoder.module if self.vision else self.module
            states = run_packed(module, tokens, positions.t(), attend, recurrence, images)
        return states if self.sends_forward else states.index_select(0, wanted)

    def _padded(self, rows: Sequence[TokenRow], reads: Reads) -> Tensor:
        switch = rope_switch(self.module.config)
        if switch is None:
            return self._batch(rows, reads)
        # A long row would change the short rows beside it. Each pass blanks the rows of the other kind.
        blank = TokenRow(rows[0].tokens[:1], rows[0].mask[:1])
        long = [len(row.tokens) > switch for row in rows]
        passes = []
        for kind in (False, True):
            kept = [i for i in range(len(rows)) if long[i] == kind]
            own_reads = [reads[i] for i in kept] or [reads[0][:0]]
            passes.append(self._batch([rows[i] for i in kept] or [blank], own_reads))
        order = np.argsort(np.repeat(long, [len(read) for read in reads]), kind="stable").argsort()
        return torch.cat(passes).index_select(0, torch.from_numpy(order).to(self.module.device))

    def _batch(self, rows: Sequence[TokenRow], reads: Reads) -> Tensor:
        inputs = pad(rows, 0, self.module.device)
        with (
            float32_output(self.module.get_output_embeddings() if self.output == "logits" else None),
            self.routing_padded(rows, reads),
        ):
            states: Tensor = getattr(self.module(**inputs, use_cache=False), self.output)
        wanted = np.concatenate([i * states.shape[1] + read for i, read in enumerate(reads)])
        return states.flatten(0, 1).index_select(0, torch.from_numpy(wanted).to(states.device))
