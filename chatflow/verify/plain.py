"""The reference's networks: padded rows through the unmodified transformers model, with plain autograd.

Nothing here is shared with the real path: not its packing, attention, head, adapters or training engine. Only an
adapter at a model's path is merged for both alike, by peft, and a router is given a choice of experts in the same way.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from chatflow.config.schema import ModelConfig
from chatflow.models.classes import causal_class, classifier_class
from chatflow.models.info import read_config
from chatflow.models.merging import plain_folder
from chatflow.models.packed.support import rope_switch
from chatflow.models.quantization import dequantizing
from chatflow.models.quiet import quietly
from chatflow.models.rows import TokenRow
from chatflow.models.vision.families import VisionSettings, why_no_images
from chatflow.storage.hub import model_folder
from chatflow.verify.networks import NetworkKind
from chatflow.verify.plain_vision import PlainVision, tower_prefixes
from chatflow.verify.routers import PlainRouters

_BATCH_TOKENS = 768  # padding included. The logits of all of them are held at once
_NUDGED_ONE_IN = 32
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


class PlainNetwork:
    """One model on one device. It holds the real run's weights on the host, in `dtype`, and computes in any."""

    def __init__(
        self,
        kind: NetworkKind,
        settings: ModelConfig,
        dtype: torch.dtype,
        temperature: float,
        device: torch.device,
        vision: VisionSettings | None = None,
    ) -> None:
        self.kind, self.dtype = kind, dtype
        self._settings, self._temperature, self._device = settings, temperature, device
        with quietly(), plain_folder(path := model_folder(settings)) as folder:
            config = dequantizing(read_config(folder))
            new_head = settings.optimizer and not any("Classification" in name for name in config.architectures or ())
            if kind is NetworkKind.CRITIC or (kind is NetworkKind.CLASSIFIER and new_head):
                config.num_labels = 1
            # SDPA keeps scores in float32, but has no soft cap.
            capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            loader = causal_class(config) if kind is NetworkKind.POLICY else classifier_class(config)
            model, report = loader.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                attn_implementation="eager" if capped else None,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            sees = vision and kind is not NetworkKind.CLASSIFIER and not why_no_images(config)
            self._vision = PlainVision(model, path, folder, config, vision) if vision and sees else None
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)
        self._model, self._routers = model.eval(), PlainRouters(model, device)
        self._weights: dict[str, Tensor] = {name: weight.detach() for name, weight in model.named_parameters()}
        frozen = () if vision and vision.trained else tower_prefixes(model, config)
        tower = {name: self._weights.pop(name) for name in list(self._weights) if name.startswith(frozen)}
        self._frozen_tower = tower if self._vision else {}
        self._trained = list(self._weights)
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        self._in_files = self._weights.keys() - absent
        for name in absent & self._weights.keys():
            self._weights[name].zero_()  # as a critic's new head is

    def start_from(self, snapshot: Mapping[str, Tensor]) -> None:
        """Takes from the run's first weights those that the files lack: new heads and adapters."""
        self._trained = list(snapshot)
        self._weights |= {name: snapshot[name] for name in snapshot if name not in self._in_files}

    def load(self, snapshot: Mapping[str, Tensor]) -> None:
        self._weights |= dict(snapshot)

    def merged(self) -> dict[str, Tensor]:
        """The float32 weights on the device, with any adapters added in."""
        return self._merge(self._on_device(torch.float32))

    @torch.no_grad()
    def outputs(self, rows: Sequence[TokenRow], dtype: torch.dtype, entropy: bool, draw: int = 0) -> list[Tensor]:
        """Each `draw` above 0 rounds in another way: see `_on_device`."""
        weights = self._merge(self._on_device(dtype, draw))
        return [output.cpu() for batch in self._batches(rows) for output in self._run(weights, rows[batch], entropy)]

    def gradients(
        self, rows: Sequence[TokenRow], upstream: Sequence[Tensor], dtype: torch.dtype, entropy: bool, draw: int = 0
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The rows' outputs, and the weights' gradients where `upstream` has the gradient at each output."""
        leaves, outputs = self._on_device(dtype, draw), list[Tensor]()
        trained = [leaves[name].requires_grad_() for name in self._trained]
        totals: list[Tensor] = []
        batches, at_routers = list(self._batches(rows)), None
        if self._routers.loss_weight:
            run = partial(self._run, self._merge(leaves), entropy=False)
            at_routers = self._routers.loss_gradients([rows[batch] for batch in batches], run)
        for index, batch in enumerate(batches):
            own = self._run(self._merge(leaves), rows[batch], entropy)
            product = (self.kind.join(own) * self.kind.join(upstream[batch]).to(self._device)).sum()
            if at_routers:
                product = product + (self._routers.logits * at_routers[index]).sum()
            found = [each.float() for each in torch.autograd.grad(product, trained, materialize_grads=True)]
            totals = list(map(torch.add, totals, found)) if totals else found
            outputs += [output.detach().cpu() for output in own]
        return outputs, dict(zip(self._trained, totals, strict=True))

    def _on_device(self, dtype: torch.dtype, draw: int = 0) -> dict[str, Tensor]:
        """A `draw` above 0 moves a few channels of the embeddings by their last bit.

        That is less than any layer's own rounding adds, and it changes how all later numbers round.
        """
        weights = {name: weight.detach().to(self._device, dtype) for name, weight in self._weights.items()}
        if draw:
            table = self._model.get_input_embeddings().weight
            name = next(name for name, weight in self._model.named_parameters() if weight is table)
            generator = torch.Generator().manual_seed(draw)
            channels = torch.randperm(table.shape[1], generator=generator)[: max(table.shape[1] // _NUDGED_ONE_IN, 2)]
            weights[name] = weights[name].clone()
            weights[name][:, channels] *= 1 - torch.finfo(dtype).eps / 2
        return weights

    def _merge(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        merged = {name: weight for name, weight in weights.items() if not name.endswith((_DOWN, _UP))}
        for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
            assert self._settings.lora
            change = (
                weights[layer + _UP] @ weights[layer + _DOWN] * self._settings.lora.alpha / self._settings.lora.rank
            )
            transposed = isinstance(self._model.get_submodule(layer), Conv1D)
            merged[f"{layer}.weight"] = merged[f"{layer}.weight"] + (change.T if transposed else change)
        return merged

    def _batches(self, rows: Sequence[TokenRow]) -> Iterator[slice]:
        """A classifier is defined by what it gives for a row alone, and with LongRoPE or images so is any model."""
        alone = (
            self.kind is NetworkKind.CLASSIFIER or rope_switch(self._model.config) or any(row.images for row in rows)
        )
        size = 1 if alone else max(_BATCH_TOKENS // max((len(row.tokens) for row in rows), default=1), 1)
        return (slice(start, start + size) for start in range(0, len(rows), size))

    def _run(self, weights: Mapping[str, Tensor], rows: Sequence[TokenRow], entropy: bool) -> list[Tensor]:
        tokens = [torch.tensor(row.tokens, device=self._device) for row in rows]
        ids, real = (pad_sequence(each, batch_first=True) for each in (tokens, list(map(torch.ones_like, tokens))))
        if rows[0].images:
            like = next(iter(weights.values()))
            weights = {**weights, **{name: weight.to(like) for name, weight in self._frozen_tower.items()}}
        head = _Head(self._model, self.kind, self._vision, rows[0])
        named = {f"model.{name}": each for name, each in weights.items()}
        first = min(len(row.prompt) for row in rows) - 1  # the first position whose logits any row needs
        with quietly(), self._routers.passing(rows):
            logits = functional_call(head, named, (ids, real, first))
        if self.kind is NetworkKind.CLASSIFIER:
            return [logits.float()]
        targets = pad_sequence([torch.tensor(row.mask[1:], device=self._device) for row in rows], batch_first=True)
        logits = logits[:, :-1][targets[:, first:]].float()
        if self.kind is NetworkKind.CRITIC:
            return list(self.kind.split(logits[:, 0], rows))
        if self._vision:
            logits[:, self._vision.masked_ids] = -1e9
        logprobs = (logits / self._temperature).log_softmax(-1)
        chosen = logprobs.gather(1, ids[:, 1:][targets][:, None])[:, 0]
        spread = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1) if entropy else torch.zeros_like(chosen)
        outputs = self.kind.split(torch.stack([chosen, spread]), rows)
        return list(map(_with_further, outputs, rows, logprobs.split([output.shape[1] for output in outputs])))


def _with_further(output: Tensor, row: TokenRow, logprobs: Tensor) -> Tensor:
    """A row's output, followed by the log-probs at its `ids`, and then by the `top` largest ones."""
    at_ids = [] if row.ids is None else [logprobs.gather(1, torch.tensor(row.ids, device=logprobs.device)).T]
    return torch.cat([output, *at_ids, *([logprobs.topk(row.top).values.T] if row.top else [])])


class _Head(nn.Module):
    """A model that gives its logits from position `first` on. A critic's are those of its classification head."""

    def __init__(self, model: Any, kind: NetworkKind, vision: PlainVision | None, first_row: TokenRow) -> None:
        super().__init__()
        self.model, self._kind, self._vision, self._row = model, kind, vision, first_row

    def forward(self, ids: Tensor, real: Tensor, first: int) -> Any:
        if self._vision and self._row.images:
            head = self.model.score if self._kind is NetworkKind.CRITIC else self.model.get_output_embeddings()
            return head(self._vision.states(self._row, ids)[:, first:])
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": real}
        if getattr(self.model.config.get_text_config(), "use_cache", False):
            inputs["use_cache"] = False
        if self._kind is NetworkKind.CRITIC:
            return self.model.score(self.model.base_model(**inputs).last_hidden_state[:, first:])
        if self._kind is NetworkKind.CLASSIFIER:
            return self.model(**inputs).logits
        kept = ids.shape[1] - first
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = kept
        return self.model(**inputs).logits[:, -kept:]
