"""Reads rows as one model would, before it loads: refuses what it could not take, and measures the prompts."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from chatflow.data.dataset import Dataset
from chatflow.data.images import text_of
from chatflow.records.errors import Refused
from chatflow.tokenization.audit import audit, features, spells_control_token
from chatflow.tokenization.examples import (
    as_chat,
    build_chat,
    completions_of,
    measurable,
    must_spell_tools,
    render_text,
)
from chatflow.tokenization.image_marks import without_first
from chatflow.tokenization.tokenizer import Prompt, Tokenizer

_BATCH_CHARACTERS = 1 << 19  # of text in one call of the tokenizer
_EXACT_CHARACTERS = 100_000  # a shorter prompt is counted exactly, even if it is far over the limit


@dataclass
class Findings:
    """What a survey found in some consecutive rows."""

    lengths: list[int] = field(default_factory=list)
    """The length of each prompt, in tokens."""
    estimated: set[int] = field(default_factory=set)
    """The rows whose prompts are so far over the limit that their lengths are estimates."""
    first_rows: dict[Hashable, int] = field(default_factory=dict)
    """For each of the features that decide how a template treats a row, the first row that has it."""
    spelled: list[tuple[int, str]] = field(default_factory=list)
    """The first row whose messages spell a control token, with that token."""
    spelled_count: int = 0

    def extend(self, later: "Findings") -> None:
        self.lengths += later.lengths
        self.estimated |= later.estimated
        self.first_rows = later.first_rows | self.first_rows
        self.spelled = self.spelled or later.spelled
        self.spelled_count += later.spelled_count


@dataclass(frozen=True)
class Survey:
    """A check of a dataset's rows, in each of the ways in which the models with one tokenizer will read them."""

    dataset: Dataset
    tokenizer: Tokenizer
    model: str
    embedding_size: int | None
    samples: bool = False
    """Whether the prompts are sampled from."""
    encodes: Sequence[Sequence[str]] = ()
    """The columns that each call of `encode` takes for completions."""
    truncates_to: int | None = None
    prompt_limit: int | None = None
    context: int | None = None
    keeps_end: bool = False
    """Whether an example that is over the `context` loses its beginning, as for a reward model, and not its end."""

    @property
    def only_scores(self) -> bool:
        """Whether it is a classifier's, which reads each prompt with some model's completion."""
        return not self.samples and not self.encodes

    def read(self, start: int, stop: int) -> Findings:
        """Checks these rows, and refuses the first that is bad."""
        findings, prompts, characters = Findings(), dict[int, str](), 0
        for index in range(start, stop):
            try:
                prompt = self._read_row(index, findings)
            except Refused as error:
                self._measure(prompts, findings)  # which may refuse an earlier row
                raise Refused(f"{self.dataset.where(index)}: {error}") from None
            if prompt is not None:
                prompts[index] = prompt
                characters += len(prompt) + 1
            if characters > _BATCH_CHARACTERS:
                self._measure(prompts, findings)
                prompts, characters = {}, 0
        self._measure(prompts, findings)
        return findings

    def warnings(self, findings: Findings) -> list[str]:
        """Each warning once, with the first row that it is about."""
        first: dict[str, int] = {}
        for index in sorted(set(findings.first_rows.values())):
            (row,) = self.dataset.rows([index])
            tokenizer = self.tokenizer.for_row(row)
            for columns in self._uses():
                for warning in audit(tokenizer, row["prompt"], completions_of(row, columns)):
                    first.setdefault(warning, index)
        for index, token in findings.spelled:
            count = "1 row spells" if findings.spelled_count == 1 else f"{findings.spelled_count:,} rows spell"
            warning = f"{count} a control token in a message, here {token}. It is read as that token, and not as text"
            first[warning] = index
        return [f"{self.dataset.where(index)}: {warning}" for warning, index in first.items()]

    def _uses(self) -> list[Sequence[str]]:
        return [*self.encodes, *([()] if self.samples else [])]

    def _read_row(self, index: int, findings: Findings) -> str | None:
        """Returns the rendered prompt, if it is to be measured."""
        (row,) = self.dataset.rows([index])
        tokenizer, prompt = self.tokenizer.for_row(row), row["prompt"]
        if self.only_scores:
            self._check_embedded(render_text(tokenizer, prompt, "."))
            return None
        if not prompt and self.samples:
            tokenizer.encode_prompt(prompt)  # raises, with advice for an empty prompt
        rendered = tokenizer.render(prompt if self.samples else measurable(tokenizer, prompt))
        self._check_text(rendered)
        chats: list[Prompt] = [] if isinstance(prompt, str) else [prompt]
        for columns in self._uses():
            completions = completions_of(row, columns)
            self._check_examples(tokenizer, prompt, completions)
            chats += [each for each in completions if not (isinstance(each, str) and isinstance(prompt, str))]
            for feature in features(tokenizer, prompt, completions):
                findings.first_rows.setdefault(feature, index)
        if chats and (token := spells_control_token(tokenizer, chats)):
            findings.spelled = findings.spelled or [(index, token)]
            findings.spelled_count += 1
        return rendered

    def _check_examples(self, tokenizer: Tokenizer, prompt: Prompt, completions: Sequence[Prompt]) -> None:
        spell = must_spell_tools(tokenizer, completions)
        for completion in completions:
            if isinstance(prompt, str) and isinstance(completion, str):
                self._check_embedded(prompt + completion + self._end)
                continue
            chat = build_chat(tokenizer, prompt, completion, spell)
            if not chat.trained():
                raise Refused("the example has no turn to learn; give it an assistant's message whose weight is not 0")
            self._check_text(chat.text())

    def _measure(self, prompts: Mapping[int, str], findings: Findings) -> None:
        for index, length in zip(prompts, self._lengths(prompts, findings), strict=True):
            try:
                if not length and self.samples:
                    raise Refused("the prompt encodes to no tokens; remove the row")
                if self.truncates_to is not None and length > self.truncates_to:
                    self._check_truncates(self.dataset.rows([index])[0], self.truncates_to)
            except Refused as error:
                raise Refused(f"{self.dataset.where(index)}: {error}") from None
            findings.lengths.append(length)

    def _lengths(self, prompts: Mapping[int, str], findings: Findings) -> list[int]:
        estimates = {
            index: estimate
            for index, text in prompts.items()
            if len(text) > _EXACT_CHARACTERS and (estimate := self.tokenizer.tokens_if_over(text, self.prompt_limit))
        }
        findings.estimated.update(estimates)
        counts = iter(self.tokenizer.count_tokens([text for index, text in prompts.items() if index not in estimates]))
        return [estimates.get(index) or next(counts) for index in prompts]

    def _check_truncates(self, row: Mapping[str, Any], limit: int) -> None:
        """Refuses a chat that would still be too long with next to no text, as it is with a long list of tools."""
        if not isinstance(row["prompt"], str):
            prompt = as_chat(measurable(self.tokenizer, row["prompt"]))
            spare = [max(len(text_of(message["content"])) - 1, 0) for message in prompt]
            least = [{**m, "content": without_first(m["content"], cut)} for m, cut in zip(prompt, spare, strict=True)]
            self.tokenizer.for_row(row).shorten_chat(least, limit, None)

    def _check_text(self, text: str) -> None:
        if layout := self.tokenizer.image_layout:
            layout.added_tokens(text)  # which refuses an image that the processor cannot take
        self._check_embedded(text)

    def _check_embedded(self, text: str) -> None:
        if self._unembedded and self._unembedded.search(text):
            ids: Iterable[int] = self.tokenizer.encode_bare(self.tokenizer.abridged(text, self.context))
            if (beyond := next((token for token in ids if token >= (self.embedding_size or 0)), None)) is not None:
                raise Refused(
                    f"the token {self.tokenizer.hf.convert_ids_to_tokens(beyond)} has the id {beyond}, and the "
                    f"embedding of {self.model} has only {self.embedding_size:,} rows. Resize it with transformers' "
                    "resize_token_embeddings and save the model, or remove the token from the row"
                )

    @cached_property
    def _end(self) -> str:
        """The token that closes a text example."""
        return self.tokenizer.decode(self.tokenizer.example_end(), special=True)

    @cached_property
    def _unembedded(self) -> re.Pattern[str] | None:
        """Matches every text that may have a token beyond the embedding, so that no other needs tokenising."""
        hf, size = self.tokenizer.hf, self.embedding_size
        if size is None or not (beyond := [index for index in hf.get_vocab().values() if index >= size]):
            return None
        added = [hf.added_tokens_decoder.get(index) for index in beyond] if len(beyond) < 100 else [None]
        normalises = not hf.is_fast or hf.backend_tokenizer.normalizer is not None
        if any(token is None or (token.normalized and normalises) for token in added):
            return re.compile("")
        return re.compile("|".join(re.escape(token.content) for token in added if token))


class ReleasedSurvey(Survey):
    """A survey that only measures the prompts, as the first release did. A run stops when it reaches a bad row."""

    def _read_row(self, index: int, findings: Findings) -> str | None:
        if self.only_scores:
            return None
        with suppress(Refused):
            return self.tokenizer.render(self.dataset.rows([index])[0]["prompt"])
        return ""

    def _measure(self, prompts: Mapping[int, str], findings: Findings) -> None:
        findings.lengths += self._lengths(prompts, findings)
