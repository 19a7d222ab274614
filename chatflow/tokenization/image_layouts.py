"""The tokens that each family's processor writes for an image, worked out from the image's size alone."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from chatflow.data.image_processor import ImageProcessor
from chatflow.data.image_tokens import ImageToken
from chatflow.data.images import ImageRef
from chatflow.records.errors import Refused
from chatflow.tokenization.image_marks import IMAGE_MARK, OPENING
from chatflow.tokenization.plain_text import ESCAPE

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Expansion(NamedTuple):
    """What a processor puts in the place of the chat template's token for one image."""

    text: str
    """With one placeholder for each run of them. Special tokens divide a text, so its length changes no other id."""
    run: int
    """The placeholders in each run."""


class ImageLayout:
    """The tokens that one model's processor writes for images. Each family of models has a subclass."""

    _template_key: ClassVar[str] = "image_token_id"  # of the model's config

    def __init__(self, hf: Any, config: "PreTrainedConfig", load_processor: Callable[[], ImageProcessor]) -> None:
        """`hf` is the model's transformers tokenizer."""
        self._hf, self._config, self._load_processor = hf, config, load_processor
        self.placeholder_id: int = config.image_token_id
        self.placeholder, self.template_token = self._token("image_token_id"), self._token(self._template_key)
        """The token that a feature replaces, and the one that the chat template writes for an image."""
        ids = (getattr(config, key, -1) for key in ("image_token_id", "video_token_id", self._template_key))
        added = hf.added_tokens_decoder
        self.reserved: dict[int, str] = {index: added[index].content for index in ids if index in added}
        """The tokens that only an image or a video may bring. Text that spells one stays text."""
        self.spelled = re.compile("|".join(map(re.escape, self.reserved.values())))
        self._expansions = lru_cache(maxsize=4096)(self._checked_expansion)

    def written(self, text: str) -> str:
        """What to tokenise for a text with marks, before `expanded` lengthens the runs of placeholders."""
        text = self.spelled.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        return IMAGE_MARK.sub(lambda mark: self._expansion_of(mark).text, text) if OPENING in text else text

    def added_tokens(self, text: str) -> int:
        """How many tokens `expanded` adds."""
        expansions = map(self._expansion_of, IMAGE_MARK.finditer(text))
        return sum(each.text.count(self.placeholder) * (each.run - 1) for each in expansions)

    def expanded(self, ids: list[int], text: str, images: Iterable[ImageRef] | None) -> list[int]:
        """The `ids` of `written(text)` with all their placeholders: `ImageToken`s of `images`, or else plain ids."""
        if OPENING not in text:
            return ids
        by_digest, runs = None if images is None else {image.digest: image for image in images}, list[list[int]]()
        for mark in IMAGE_MARK.finditer(text):
            written, run = self._expansion_of(mark)
            for first in range(0, written.count(self.placeholder) * run, run):
                if by_digest is None:
                    runs.append([self.placeholder_id] * run)
                else:
                    image = by_digest[mark[1]]
                    runs.append([ImageToken(self.placeholder_id, image, first + at) for at in range(run)])
        whole, done = list[int](), 0
        for tokens in runs:
            at = ids.index(self.placeholder_id, done)
            whole += ids[done:at] + tokens
            done = at + 1
        return whole + ids[done:]

    def collapsed(self, ids: Iterable[int]) -> list[int]:
        """`ids` with one placeholder for each run of them."""
        kept: list[int] = []
        for token in ids:
            if token != self.placeholder_id or kept[-1:] != [token]:
                kept.append(token)
        return kept

    def check_processor(self) -> None:
        """Refuses the processor's files or settings now, and not at the first image."""
        self._expansions(64, 64)

    def _expansion(self, image: ImageRef) -> Expansion:
        raise NotImplementedError

    def _expansion_of(self, mark: re.Match[str]) -> Expansion:
        return self._expansions(int(mark[2]), int(mark[3]))

    def _checked_expansion(self, width: int, height: int) -> Expansion:
        try:
            return self._expansion(ImageRef.of_size(width, height))
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise Refused(
                f"the image processor of {self._hf.name_or_path} cannot take an image of {width} × {height} pixels "
                f"({error}); crop or pad the image, or check data.image_processor_kwargs"
            ) from None

    @cached_property
    def _processor(self) -> ImageProcessor:
        try:
            return self._load_processor()
        except Refused:
            raise
        except Exception as error:  # transformers raises many kinds, for files and settings alike
            raise Refused(
                f"cannot load the image processor of {self._hf.name_or_path}: {error}\n"
                "Save the model's processor into its folder, or check data.image_processor_kwargs."
            ) from None

    def _token(self, key: str) -> str:
        if (token := self._hf.added_tokens_decoder.get(index := getattr(self._config, key))) is None:
            raise Refused(
                f"the config of {self._hf.name_or_path} has {index} as its {key}, which is no added token of its "
                "tokenizer; save the model's own tokenizer into its folder"
            )
        return str(token.content)


class _SmolVLM(ImageLayout):
    """Tiles, row by row, and then the whole image at the size of a tile."""

    def _expansion(self, image: ImageRef) -> Expansion:
        fake, (rows, columns) = "<fake_token_around_image>", self._processor.tiles(image)
        lines = [
            "".join(f"{fake}<row_{row + 1}_col_{column + 1}>{self.placeholder}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        overview = f"{fake}<global-img>{self.placeholder}{fake}"
        side = self._processor.hf.max_image_size["longest_edge"] // self._config.vision_config.patch_size
        return Expansion(
            "".join([*lines, "\n", overview]) if lines else overview, side**2 // self._config.scale_factor**2
        )


class _Qwen(ImageLayout):
    """A placeholder for each square of merged patches. The chat template writes the tokens around them."""

    def _expansion(self, image: ImageRef) -> Expansion:
        if not self._processor.hf.do_resize:
            raise Refused("data.image_processor_kwargs: a Qwen model's images must be resized; remove do_resize")
        rows, columns = self._processor.grid(image)
        return Expansion(self.placeholder, rows * columns)


class _Gemma3(ImageLayout):
    """The same number of placeholders for every image, in a paragraph of their own."""

    _template_key = "boi_token_id"

    def _expansion(self, image: ImageRef) -> Expansion:
        if self._processor.hf.do_pan_and_scan:
            raise Refused(
                "data.image_processor_kwargs: Gemma 3's crops are not supported; set do_pan_and_scan to false"
            )
        text = f"\n\n{self.template_token}{self.placeholder}{self._token('eoi_token_id')}\n\n"
        return Expansion(text, self._config.mm_tokens_per_image)


LAYOUTS: Mapping[str, type[ImageLayout]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SmolVLM),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _Qwen),
    "gemma3": _Gemma3,
}
"""By model type."""
