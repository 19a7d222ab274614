"""What `Policy`, `Critic` and `Reward` have in common."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from chatflow.config.schema import ModelConfig
from chatflow.data.batch import Batch, from_records, ids_of, records_of
from chatflow.data.image_tokens import placed_images
from chatflow.flow.call import log
from chatflow.flow.graph import MethodKind
from chatflow.flow.role import Role, method
from chatflow.flow.trace import MethodSpec
from chatflow.models.info import read_model_info
from chatflow.parallel.threads import sharing_threads
from chatflow.roles.kl_controller import KLController
from chatflow.roles.loaded_model import LoadedModel, NetworkLoader
from chatflow.roles.objective import Objective, check_loss_inputs, loss_spec
from chatflow.roles.protocols import NamedWeights
from chatflow.roles.sequences import sample_ids, sequence_record
from chatflow.roles.trainer import Counters, Trainer
from chatflow.storage.adapter_folder import EXPORTED_ADAPTER
from chatflow.storage.hub import model_folder
from chatflow.tokenization.examples import encode_row
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.tokenization.truncation import example_length


class NetworkRole(Role):
    """A role that holds a Hugging Face network, as a `LoadedModel`, and trains it through a `Trainer`.

    It implements `WeightSync` and `Offloadable`. A subclass that has a `setup` calls this one's first.
    """

    _loss_arguments: ClassVar[tuple[str, ...]] = ("rows",)  # what a loss gets by declaring it
    reads_images: ClassVar[bool] = True
    """Whether the role gives images to a network that can read them."""
    model: LoadedModel
    trainer: Trainer
    _merge_adapter = True

    def setup(self) -> None:
        path = model_folder(self.config)
        if self.config.optimizer:  # its export needs the tokenizer, whose files may be out of reach by then
            self.tokenizer = self._load_tokenizer(path)
        self.counters, self._kl_controller = Counters(), KLController()
        model_info = read_model_info(path, f"models.{self.name}.path")
        self._context, self._vocabulary = model_info.context, model_info.predicted_ids
        self._load()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A frozen model loads it when it is first used. A reference never does, which saves tens of megabytes."""
        self.rank_context.check_files()
        return self._load_tokenizer(model_folder(self.config))

    def _load_tokenizer(self, path: str) -> Tokenizer:
        use = self.run_config.vision_use
        tokenizer = Tokenizer.load(path, self.run_config.data, use.includes(self.name) and self.reads_images)
        tokenizer.why_no_images = use.on_text.get(self.name, tokenizer.why_no_images)
        return tokenizer

    def _load(self) -> None:
        given: LoadedModel | None = self.rank_context.model
        with sharing_threads(self.rank_context.loading_with):
            self.model = given or LoadedModel.load(
                self._network_loader(),
                self.run_config,
                self.name,
                self.mesh,
                self._merge_adapter,
                self.rank_context.export_format,
            )
        self.trainer = Trainer(self.name, self.run_config, self.model, self.counters)

    def _load_with_adapter_attached(self) -> None:
        logging.getLogger("chatflow").warning(
            "models.%s.path: this run began when an adapter beside weights was trained in place, and goes on so; "
            "a new run starts from the adapted model",
            self.name,
        )
        self.offload()  # the device may have no room for both
        self._merge_adapter = False
        self._load()
        self.rank_context.check_files()

    def _network_loader(self) -> NetworkLoader:
        raise NotImplementedError

    @method(kind=MethodKind.ENCODE)
    def encode(self, batch: Batch, *columns: str) -> Batch:
        """Sequences from the data: each prompt with its `completion`, or with each of the named columns."""
        columns, data = columns or ("completion",), self.run_config.data
        limit = data.max_prompt_tokens if data.long_prompts == "truncate" else None
        metric = "examples_cut_off" if self.rank_context.samples else "cut_off"  # `generate` logs a cut_off too
        records = []
        for row in records_of(batch):
            for index, (tokens, mask) in enumerate(encode_row(self.tokenizer, row, columns, limit, self._context)):
                log(metric, too_long := len(tokens) > (self._context or len(tokens)))
                if too_long:
                    tokens, mask = self._shorten(row, tokens, mask)
                arrays = np.asarray(tokens, dtype=np.int64), np.asarray(mask, dtype=np.bool_)
                images = placed_images(tokens) if self.tokenizer.image_layout else ()
                records.append(sequence_record(row, *arrays, self.tokenizer, images, sample_index=index))
        return from_records(sample_ids(ids_of(batch), len(columns)), records)

    def _shorten(self, row: Mapping[str, Any], tokens: list[int], mask: list[bool]) -> tuple[list[int], list[bool]]:
        """An example that is longer than the model's context loses its end."""
        length = example_length(tokens, mask, self._context)
        return tokens[:length], mask[:length]

    @method(writes=True, kind=MethodKind.TRAIN)
    def train(
        self, loss: Callable[..., Tensor], seqs: Batch, *, mini_batches: int = 1, epochs: int = 1, **inputs: Any
    ) -> None:
        """Makes `epochs` passes over `seqs`, each of `mini_batches` updates. `inputs` go to the loss."""
        self.trainer.train(seqs, self._objective(loss, seqs, inputs), mini_batches, epochs)

    def _objective(self, loss: Callable[..., Tensor], seqs: Batch, inputs: Mapping[str, Any]) -> Objective:
        return Objective(loss, seqs, inputs)

    @method(writes=True, scope="batch", kind=MethodKind.ADAPT_KL)
    def adapt_kl(
        self, logprobs: list[Tensor], ref: list[Tensor], *, initial: float, target: float, rate: float = 0.1
    ) -> float:
        """This step's KL coefficient. The next one is steered towards `target` nats a sequence.

        Any trained model can keep the controller, whose state is saved with that model's.
        """
        return self._kl_controller.step(logprobs, ref, initial, target, rate)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.model.named_weights()

    def load_weights(self, weights: NamedWeights, mix: float = 1.0) -> None:
        self.model.load_weights(weights, mix)

    def sync_state(self) -> dict[str, Any]:
        return {"version": self.counters.version}

    def load_sync_state(self, state: Mapping[str, Any]) -> None:
        self.counters.version = state["version"]

    def apply_budgets(self) -> None:
        """Takes over the budgets of `config`, after the run has lowered one for a lack of memory."""
        self.model.micro_batch_tokens = self.config.micro_batch_tokens

    def offload(self) -> None:
        self.model.offload()

    def onload(self) -> None:
        self.model.backend.onload()

    def state_dict(self) -> Iterator[tuple[str, Any]]:
        yield "kl_factor", self._kl_controller.factor
        yield "version", self.counters.version
        yield "skipped_in_a_row", self.counters.skipped_in_a_row
        yield from self.model.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.model.needs_attached_adapter(state):
            self._load_with_adapter_attached()
        self.model.backend.load_state(state)
        self._kl_controller.factor = state.get("kl_factor", 1.0)  # older checkpoints have it only for a critic
        self.counters.version, self.counters.trained_in = state["version"], 0
        self.counters.skipped_in_a_row = state["skipped_in_a_row"]

    def export(self, folder: Path | None) -> None:
        if folder and self.config.lora and self.model.began_with_adapter:  # the export reads that adapter again
            self.rank_context.check_files()
        self.model.export(folder)
        if folder:
            self._save_tokenizer(folder)
            if (adapter := folder / EXPORTED_ADAPTER).is_dir():  # which may be copied elsewhere alone
                self._save_tokenizer(adapter)

    def _save_tokenizer(self, folder: Path) -> None:
        self.tokenizer.save(folder)

    @classmethod
    def plan_call(cls, spec: MethodSpec, arguments: Mapping[str, Any], config: ModelConfig) -> MethodSpec:
        if spec.writes and config.optimizer is None:
            raise ValueError("this model is frozen; give it an optimizer in the config, as in {lr: 1e-5}")
        for count in ("n", "mini_batches", "epochs") if spec.kind else ():
            if type(value := arguments.get(count, 1)) is not int or value < 1:
                raise ValueError(f"{count} must be a whole number from 1, not {value!r}")
        for key in ("initial", "target") if spec.kind is MethodKind.ADAPT_KL else ():
            if isinstance(value := arguments.get(key), int | float) and value <= 0:
                raise ValueError(f"{key} is {value}, and the coefficient could never adapt; make it above 0")
        if spec.kind is not MethodKind.TRAIN:
            return spec
        loss = loss_spec(arguments.get("loss"))
        trains = next(each for each in cls.__mro__ if NetworkRole.train.__name__ in vars(each))
        if supplied := vars(trains).get("_loss_arguments"):  # a subclass's own `train` may give the loss other inputs
            check_loss_inputs(arguments["loss"], arguments.get("inputs", {}), supplied)
        return replace(spec, scope=loss.scope, mini_batches=arguments.get("mini_batches", 1))
