"""The reward role: a sequence classifier, reward functions, or both."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.config.schema import Config
from chatflow.data.batch import VALUE, Batch, ids_of, records_of
from chatflow.data.image_tokens import without_placed_images
from chatflow.data.images import text_of
from chatflow.data.routing import without_routing
from chatflow.flow.call import current_call, log
from chatflow.flow.graph import MethodKind
from chatflow.flow.role import method
from chatflow.models.info import read_model_info
from chatflow.models.rows import TokenRow
from chatflow.records.errors import RunFailed
from chatflow.rewards.functions import RewardFunctions, check_classifier
from chatflow.roles.base import NetworkRole
from chatflow.roles.loaded_model import NetworkLoader
from chatflow.roles.objective import Counts, Objective
from chatflow.roles.sequences import is_sequences
from chatflow.storage.hub import model_folder
from chatflow.tokenization.examples import encode_text
from chatflow.tokenization.tokenizer import Messages, Prompt, Tokenizer


class Reward(NetworkRole):
    """A sequence classifier, reward functions, or both: `role: reward` in a config.

    This class is the classifier. The functions occupy no device: see `FunctionScorer`.
    """

    reads_images = False

    def setup(self) -> None:
        super().setup()
        model_info = read_model_info(model_folder(self.config), f"models.{self.name}.path")
        self._context = int(min(model_info.context or math.inf, self.tokenizer.hf.model_max_length))
        if self.config.optimizer:
            # Examples close with an end token. With the export's tokenizer, so do the texts that it scores.
            with TemporaryDirectory() as folder:
                self.tokenizer.save(folder, append_end=True)
                self.tokenizer = Tokenizer(Tokenizer.load(folder).hf, self.tokenizer.stop_ids, self.run_config.data)
        self._label = model_info.labels.index(self.config.label) if self.config.label else None

    def _network_loader(self) -> NetworkLoader:
        from chatflow.models.scoring import Classifier  # seconds, which the driver need not spend

        model_info = read_model_info(model_folder(self.config), f"models.{self.name}.path")
        new_head = self.config.optimizer is not None and not model_info.is_classifier
        return partial(Classifier.load, seed=self.run_config.seed, new_head=new_head)

    def _objective(self, loss: Callable[..., Tensor], seqs: Batch, inputs: Mapping[str, Any]) -> Objective:
        return _RewardObjective(loss, seqs, inputs, self._label)

    def _save_tokenizer(self, folder: Path) -> None:
        self.tokenizer.save(folder, append_end=True)

    def _shorten(self, row: Mapping[str, Any], tokens: list[int], mask: list[bool]) -> tuple[list[int], list[bool]]:
        """Keeps the end, as `score` does: that is where a pair's rows differ."""
        start, end = mask.index(True), len(mask) - mask[::-1].index(True)
        text = self.tokenizer.decode(tokens[start:end], after=tokens[:start])
        kept = encode_text(self.tokenizer.for_row(row), row["prompt"], text, self._context)
        return kept, [False, *mask[len(mask) - len(kept) + 1 :]]

    @method(kind=MethodKind.SCORE)
    def score(self, seqs: Batch) -> Any:
        """Each sequence's reward. NaN is unscored."""
        _require_sequences(seqs)
        rows = []
        for row in records_of(seqs):
            prompt = _before_last_turn(row["prompt"], self.tokenizer.plain(row["env_transcript"] or []))
            ids = encode_text(self.tokenizer.for_row(row), prompt, row["text"], self._context)
            tokens = np.array(ids, dtype=np.int64)
            rows.append(TokenRow(tokens, np.arange(len(tokens)) > 0))
        rewards = self.model.infer(rows, [1] * len(rows), lambda logits: _rewards(logits, self._label))
        scores = torch.cat([torch.zeros(0), *rewards])
        if not self.config.functions:
            check_classifier(f"models.{self.name}", scores.tolist(), self.config.classifier_weight)
            scores = scores * self.config.classifier_weight
            _log_scores(scores.tolist())
        return scores


class _RewardObjective(Objective):
    """An objective whose loss gets each row's reward, where the classifier gives logits."""

    def __init__(self, loss: Callable[..., Tensor], seqs: Batch, inputs: Mapping[str, Any], label: int | None) -> None:
        super().__init__(loss, seqs, inputs)
        self._label = label

    def network_rows(self, seqs: Batch) -> list[TokenRow]:
        """An episode that forked has one reward, that of its last branch."""
        return [replace(row, branches=()) for row in super().network_rows(seqs)]

    def share(self, output: Tensor, positions: Sequence[int], counts: Counts) -> Tensor:
        return self.evaluate(_rewards(output, self._label), positions, counts)


def _rewards(logits: Tensor, label: int | None) -> Tensor:
    """The probability of `label`, or without one, the single logit."""
    logits = logits.float()
    if label is None:
        return logits[:, 0]
    return logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(-1)[:, label]


class FunctionScorer:
    """The `score` of a reward with functions. It runs on an op worker, after the classifier if there is one."""

    def __init__(self, name: str, run: Config) -> None:
        self._name, self._config, self._steps, self._faults = name, run.models[name], run.steps, run.faults
        self._functions: RewardFunctions | None = None  # loaded where they run

    def close(self) -> None:
        if self._functions:
            self._functions.close()

    def __call__(self, seqs: Batch, classifier: Tensor | None = None) -> Batch:
        _require_sequences(seqs)
        self._functions = self._functions or RewardFunctions(self._config, f"models.{self._name}", self._faults)
        rows = [
            without_placed_images(without_routing(row))
            | {"prompt_ids": row["prompt_ids"].tolist(), "completion_ids": row["completion_ids"].tolist()}
            for row in records_of(seqs)
        ]
        call = current_call()
        given = None if classifier is None else classifier.tolist()
        scores = self._functions.score(rows, given, call.progress, call.step, self._steps)
        if scores.failures:
            logging.getLogger("chatflow").warning("left unscored in step %d: %s", call.step, scores.failures[0])
        call.unscored_causes.extend(scores.failures)
        if unscored := [at for at, total in enumerate(scores.total) if math.isnan(total)]:
            silent = [name for name, values in scores.parts.items() if math.isnan(values[unscored[0]])]
            call.unscored_causes.append(f"{', '.join(silent)} of models.{self._name} returned None or NaN")
        _log_scores(scores.total)
        for name, values in (scores.parts | scores.extras).items():
            log(name, values)
        parts = [{name: values[row] for name, values in scores.parts.items()} for row in range(len(rows))]
        numbers, reasons = map(scores.numbers_of, range(len(rows))), map(scores.reasons_of, range(len(rows)))
        fields = {"parts": parts, "weights": [scores.weights] * len(rows), "numbers": numbers, "reasons": reasons}
        return Batch(ids_of(seqs), {VALUE: scores.total, **fields})


def _before_last_turn(prompt: Prompt, transcript: Messages) -> Prompt:
    """An episode's `text` is only its last turn, and a classifier scores all of it."""
    if isinstance(prompt, str):
        return prompt + "".join(text_of(message["content"]) for message in transcript[:-1])
    return [*prompt, *transcript[:-1]]


def _require_sequences(seqs: Any) -> None:
    if len(seqs) and not is_sequences(seqs):
        raise RunFailed("score takes sequences: pass it the result of `generate` or `encode`")


def _log_scores(scores: Sequence[float]) -> None:
    log("score", scores)
    log("unscored", [math.isnan(score) for score in scores], reduce="sum")
