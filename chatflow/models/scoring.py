"""Models with a small head: a critic's value at each token, and a classifier's logits for each row."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from chatflow.models.body import Body, pad
from chatflow.models.classes import classifier_class
from chatflow.models.first_token import first_token_only
from chatflow.models.info import read_config
from chatflow.models.loading import finish_loading, read_model, refuse_absent
from chatflow.models.packed.support import rope_switch
from chatflow.models.precision import float32_output
from chatflow.models.pretrained import Pretrained
from chatflow.models.probe import agree, choose_body, find_obstacle, is_device_failure, probe_rows
from chatflow.models.quiet import quietly
from chatflow.models.rows import Reads, TokenRow
from chatflow.models.vision.families import VisionSettings
from chatflow.records.errors import Refused

log = logging.getLogger("chatflow")


def _read_classifier(
    path: str, device: torch.device, dtype: torch.dtype, *, one_logit: bool, **options: Any
) -> tuple[Any, list[nn.Parameter]]:
    """A classifier, and the parameters of its head that the checkpoint did not fill. `options` are `read_model`'s."""
    config = read_config(path)
    if one_logit and config.num_labels != 1:
        config.num_labels, config.problem_type = 1, None
    model, absent = read_model(classifier_class(config), path, config, device, dtype, **options)
    in_body = [name for name in absent if name.startswith(f"{model.base_model_prefix}.")]
    refuse_absent(path, [name for name in in_body if ".pooler." not in name])
    return model, [parameter for name, parameter in model.named_parameters() if name in absent]


class ValueModel(Pretrained):
    """A critic's network: a language model's trunk, with a head that gives one value a token."""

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
        """Keeps a one-logit head that the checkpoint has, and otherwise starts from a head of zeros."""
        with quietly():
            model, untrained = _read_classifier(
                path,
                device,
                dtype,
                one_logit=True,
                checkpointing=activation_checkpointing,
                merge_adapter=merge_adapter,
                vision=vision,
                compute_dtype=compute_dtype,
            )
            if not isinstance(getattr(model, "score", None), nn.Linear):
                raise Refused(f"{path}: a critic needs a value at each token; choose a causal language model")
            for parameter in untrained:
                nn.init.zeros_(parameter)
            wrap = partial(cls._wrap, model, activation_checkpointing)
            return finish_loading(model, wrap, device, dtype, compute_dtype, lazily)

    @classmethod
    def _wrap(cls, model: Any, checkpointing: bool) -> Self:
        return cls(model, replace(choose_body(model), checkpointing=checkpointing))

    def forward(self, rows: Sequence[TokenRow]) -> Tensor:
        """The value of the state before each scored token."""
        with float32_output(self.model.score):
            values: Tensor = self.model.score(self.states(rows))
        return self.read_share(rows).joined(values[:, 0].float())


class Classifier(Pretrained):
    """A reward's network: a sequence classifier that gives each row's logits."""

    def __init__(self, model: Any, body: Body) -> None:
        super().__init__(model, body)
        self.one_pass = body.packed or self._ignores_padding()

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
        seed: int = 0,
        new_head: bool = False,
    ) -> Self:
        """With `new_head` the model has one logit, from a seeded head unless the checkpoint has one.

        A classifier reads only text, whatever `vision` is.
        """
        with quietly():
            model, untrained = _read_classifier(
                path,
                device,
                dtype,
                one_logit=new_head,
                checkpointing=activation_checkpointing,
                merge_adapter=merge_adapter,
            )
            if untrained and not new_head:
                raise Refused(
                    f"{path}: the checkpoint has no trained classification head, so its scores would be "
                    "random; choose a reward model or a classifier, or train one first"
                )
            generator = torch.Generator().manual_seed(seed % 2**64)
            for parameter in untrained:
                scale = (parameter.shape[-1] + 1) ** -0.5 if parameter.ndim > 1 else 0.0
                parameter.detach().copy_(scale * torch.randn(parameter.shape, generator=generator))
            wrap = partial(cls._wrap, model, activation_checkpointing)
            return finish_loading(model, wrap, device, dtype, compute_dtype, lazily)

    @classmethod
    def _wrap(cls, model: Any, checkpointing: bool) -> Self:
        body = Body(model.base_model, packed=True, checkpointing=checkpointing)
        if isinstance(getattr(model, "score", None), nn.Linear):
            if not (obstacle := find_obstacle(body)):
                return cls(model, body)
            log.warning("%s takes the padded path, which is slower: %s", model.name_or_path, obstacle)
        return cls(model, replace(body, packed=False))

    def forward(self, rows: Sequence[TokenRow]) -> Tensor:
        """[rows, labels]: what transformers gives for each row on its own."""
        if self.packed:
            with float32_output(self.model.score):
                logits: Tensor = self.model.score(self.states(rows))
            return self.read_share(rows).joined(logits.float())
        return self._padded(rows) if self.one_pass else torch.cat([self._padded([row]) for row in rows])

    def reads(self, rows: Sequence[TokenRow]) -> Reads:
        """transformers reads a decoder at the last token that is not the pad id, even if that ends rows."""
        pad_id = self.model.config.get_text_config().pad_token_id
        return [(np.arange(len(row.tokens)) * (row.tokens != pad_id)).argmax(keepdims=True) for row in rows]

    def _padded(self, rows: Sequence[TokenRow]) -> Tensor:
        config = self.model.config.get_text_config()
        pad_id = padding = getattr(config, "pad_token_id", None)
        if pad_id is None:
            padding = min(set(range(len(rows) + 1)) - {int(row.tokens[-1]) for row in rows})
        config.pad_token_id = padding
        options = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        try:
            with self.body.running(), self.body.routing_padded(rows, self.reads(rows)), first_token_only(self.model):
                logits: Tensor = self.model(**pad(rows, config.pad_token_id, self.model.device), **options).logits
        finally:
            config.pad_token_id = pad_id
        return logits.float()

    @torch.no_grad()
    def _ignores_padding(self) -> bool:
        rows = probe_rows(self.model, (4, 8, 8))
        try:
            batched, alone = self._padded(rows), torch.cat([self._padded(rows[:1]), self._padded(rows[1:])])
        except Exception as error:  # the model's own code: BART, for one, insists on an end token in each row
            if is_device_failure(error):
                raise
            batched = None
        if batched is not None and agree(batched, alone, self.model.dtype) and not rope_switch(self.model.config):
            return True
        log.warning("%s scores one row at a time, because padding may change it", self.model.name_or_path)
        return False
