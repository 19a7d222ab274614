"""Encodes the prompts of a call of `generate`: the data's own, or those that the flow built."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from chatflow.config.schema import DataConfig
from chatflow.flow.call import current_call, log
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import FarTooLong, Prompt, Tokenizer


class PromptEncoder:
    """The encoder of one call's prompts. It keeps count of those that it has truncated."""

    def __init__(
        self, model: str, data: DataConfig, tokenizer: Tokenizer, context: int | None, new_tokens: int
    ) -> None:
        """A prompt must leave room for `new_tokens` in the `context` of the policy `model`."""
        self._model, self._data, self._tokenizer = model, data, tokenizer
        self._context, self._new_tokens = context, new_tokens
        self._truncated: list[bool] = []  # for each built prompt that could be truncated, whether it was

    def with_image_refs(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Prompts that the flow built, with a reference in place of each PIL image."""
        if not self._tokenizer.image_layout:
            return prompts
        from PIL.Image import Image

        from chatflow.data.image_decoding import BadImage
        from chatflow.data.image_files import inline_image

        to_ref = partial(inline_image, max_pixels=self._data.max_image_pixels)
        try:
            return [replace_leaves(prompt, Image, to_ref) for prompt in prompts]
        except BadImage as error:
            raise Refused(f"{self._model}: an image in a prompt that the flow built cannot be used: {error}") from None

    def encode(self, row: Mapping[str, Any], prompt: Prompt, built: bool) -> list[int]:
        """The ids of the row's own prompt, or of one that the flow `built` for it.

        A built prompt, such as a judge's, is plain text, is not offered the row's tools, and is bounded only by the
        context.
        """
        tokenizer, truncates = self._tokenizer.for_row(row, tools=not built), self._data.long_prompts == "truncate"
        limit = self._data.max_prompt_tokens if truncates else None
        prompt = tokenizer.plain_prompt(prompt, row) if built and prompt else prompt
        if built and truncates:
            limit = tokenizer.built_prompt_limit(prompt, self._context, self._new_tokens)
            self._truncated.append(limit is not None)
        try:
            return tokenizer.encode_prompt(prompt, limit, context=self._context)
        except FarTooLong as error:
            raise Refused(f"{self._model}: {error}; shorten it, or set data.long_prompts to truncate") from None

    def report_truncation(self, warns: bool) -> None:
        """Logs how many built prompts were truncated. One rank of a replica also `warns` of them."""
        if truncated := self._truncated:
            log("prompts_truncated", truncated, reduce="sum")
        if any(truncated) and warns:
            logging.getLogger("chatflow").warning(
                "%s: %d of %d prompts that the flow built did not fit the model's context of %d tokens in step %d, "
                "and were truncated (data.long_prompts). Shorten them in the flow, where you choose what is lost.",
                *(self._model, sum(truncated), len(truncated), self._context, current_call().step),
            )
