"""A causal language model that gives the log-probs of its rows' scored tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from chatflow.models.body import Body
from chatflow.models.classes import causal_class
from chatflow.models.head import Entropy, Head, score_logits
from chatflow.models.info import is_known_by_name, read_config
from chatflow.models.loading import finish_loading, read_model, refuse_absent
from chatflow.models.pretrained import Pretrained
from chatflow.models.probe import choose_body, find_head, padded_body
from chatflow.models.quiet import quietly
from chatflow.models.rows import TokenRow
from chatflow.models.tied_embedding import TiedGradient
from chatflow.models.vision.families import VisionSettings
from chatflow.models.vision.vision import Vision
from chatflow.parallel.context import ReadShare
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.pipeline import Stage


class LanguageModel(Pretrained):
    """A policy's network: a causal language model whose `forward` gives log-probs."""

    def __init__(self, model: Any, body: Body, head: Head | None) -> None:
        """Without a `head`, the body is the whole model and gives logits."""
        super().__init__(model, body)
        self.head = head

    @classmethod
    def load(
        cls,
        path: str,
        *,
        device: torch.device,
        dtype: torch.dtype,
        activation_checkpointing: bool = False,
        lazily: bool = False,
        compute_dtype: torch.dtype | None = None,
        merge_adapter: bool = True,
        vision: VisionSettings | None = None,
    ) -> Self:
        """See `finish_loading` for `lazily` and `compute_dtype`, and `read_model` for `merge_adapter` and `vision`."""
        with quietly():
            config = read_config(path)
            model, absent = read_model(
                causal_class(config),
                path,
                config,
                device,
                dtype,
                checkpointing=activation_checkpointing,
                merge_adapter=merge_adapter,
                vision=vision,
                compute_dtype=compute_dtype,
            )
            refuse_absent(path, absent)
            wrap = partial(cls._wrap, model, activation_checkpointing)
            return finish_loading(model, wrap, device, dtype, compute_dtype, lazily)

    @classmethod
    def _wrap(cls, model: Any, checkpointing: bool) -> Self:
        # An attached adapter may have wrapped the head of a family that is known by name.
        known = is_known_by_name(model.config) and type(model.get_output_embeddings()) is nn.Linear
        if head := Head() if known else find_head(model):
            body = choose_body(model)
        else:
            whole = Body(model, packed=False, output="logits")
            body = padded_body(whole, model, "its head is more than a linear layer")
        if head and model.device.type != "cpu":
            head = head.for_gpu()
        return cls(model, replace(body, checkpointing=checkpointing), head)

    def add_vision(self, vision: Vision) -> None:
        super().add_vision(vision)
        assert self.head and self.head.softcap is None  # as no family that reads images has
        self.head = replace(self.head, masked=vision.masked_ids)

    def set_parallelism(self, mesh: Mesh, stage: Stage) -> None:
        super().set_parallelism(mesh, stage)
        if self.head:
            axis = mesh.tensor if self.splits_vocabulary else self.head.axis
            self.head = replace(self.head, axis=axis).for_share_of_tokens(mesh.cp_size)

    def forward(self, rows: Sequence[TokenRow], temperature: float, entropy: Entropy = "none") -> Tensor:
        """[2, tokens]: the log-prob of each scored token and, if asked for, the entropy of its distribution.

        If the rows have `ids` or `top`, which must then be as many in all of them, `Head.score` says what follows.
        One tensor, because ZeRO-3 takes a step for each output that a loss uses, and a dummy uses only the first.
        """
        if self.head is None:
            logits = self.states(rows)
            return score_logits(logits, _targets(rows, ReadShare(), logits.device), temperature, entropy, rows[0].top)
        linear = self.model.get_output_embeddings()
        tied = TiedGradient(self.model.get_input_embeddings(), linear)
        with tied.embedding():
            states = self.states(rows)
        share = self.read_share(rows)
        targets = _targets(rows, share, states.device)
        return share.joined(self.head.score(linear, states, targets, temperature, entropy, tied, rows[0].top), 1)


def _targets(rows: Sequence[TokenRow], share: ReadShare, device: torch.device) -> Tensor:
    targets = np.concatenate([row.tokens[row.mask] for row in rows])
    if further := [row.ids for row in rows if row.ids is not None]:
        targets = np.column_stack([targets, np.concatenate(further)])
    return torch.from_numpy(share.own(targets)).to(device)
