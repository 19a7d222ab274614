"""Plain transformers on a run's own rows: `model.generate`, and a training step on padded batches."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from scripts.gpu_trial.device import describe_device
from scripts.gpu_trial.run_records import Rows
from scripts.gpu_trial.tokenizer import END_ID
from scripts.gpu_trial.workloads import Workload

_UNTRAINED = -100  # the label that cross_entropy ignores


class Baseline:
    """A transformers model that is bfloat16 throughout. It keeps no float32 master weights, which favours it."""

    def __init__(self, workload: Workload, folder: Path, device: str) -> None:
        # cuDNN's attention builds a graph for each new shape, and here every token and every batch has a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        self._workload, self._device = workload, device
        self._padded_tokens = workload.padded_tokens * min(describe_device(device)["memory_bytes"] / 80e9, 1)

    def generate(self, rows: Rows, most_tokens: int | None = None) -> None:
        """Samples all rows in one batch, for as many tokens as the longest of them has.

        `generate` computes every row until the last one ends, so this is its time for rows of these lengths.
        """
        tokens, mask = self._padded([row["prompt_ids"] for row in rows], "left")
        count = most_tokens or max(len(row["completion_ids"]) for row in rows)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "eos_token_id": None}
        output = self.model.generate(input_ids=tokens, attention_mask=mask, pad_token_id=END_ID, **sampling)
        assert output.shape[1] == tokens.shape[1] + count

    def begin_training(self) -> None:
        """Adapters come only now, so that `generate` is timed without their cost."""
        if rank := self._workload.lora_rank:
            import peft

            settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, settings, autocast_adapter_dtype=False)
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, lr=self._workload.lr, fused=True)

    def train(self, rows: Rows) -> None:
        """One policy-gradient update, with the gradient accumulated over micro-batches."""
        count = sum(len(row["completion_ids"]) for row in rows)
        mean = sum(row["reward"] for row in rows) / len(rows)
        for batch in self._micro_batches(rows):
            advantages = torch.tensor([row["reward"] - mean for row in batch], device=self._device)
            (-(advantages[:, None] * self.logprobs(batch)).sum() / count).backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def logprobs(self, rows: Rows) -> Tensor:
        """[rows, longest]: the log-prob of the next token where that is a completion's, and 0 elsewhere."""
        tokens, mask = self._padded([row["prompt_ids"] + row["completion_ids"] for row in rows], "right")
        labels, _ = self._padded(
            [[_UNTRAINED] * len(row["prompt_ids"]) + row["completion_ids"] for row in rows], "right"
        )
        labels = labels.masked_fill(mask == 0, _UNTRAINED).roll(-1, 1)  # a prompt's first label comes last
        logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        return -cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels)

    def _micro_batches(self, rows: Rows) -> Iterator[Rows]:
        """Consecutive rows, as many as fit when they are padded to the longest among them."""
        batch: Rows = []
        for row in rows:
            longest = max(len(each["prompt_ids"]) + len(each["completion_ids"]) for each in (*batch, row))
            if batch and longest * (len(batch) + 1) > self._padded_tokens:
                yield batch
                batch = []
            batch.append(row)
        yield batch

    def _padded(self, rows: Sequence[Sequence[int]], side: str) -> tuple[Tensor, Tensor]:
        tokens = [torch.tensor(row) for row in rows]
        padded = pad_sequence(tokens, batch_first=True, padding_value=END_ID, padding_side=side)
        mask = pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True, padding_side=side)
        return padded.to(self._device), mask.to(self._device)
