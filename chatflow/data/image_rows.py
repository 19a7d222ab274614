"""Takes the images out of a row, and puts a slot for each in its place in the conversation."""

import mimetypes
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from chatflow.data.formats import COMPLETIONS, STARTS, DualRow, as_answer, as_chat
from chatflow.data.image_store import ImageStore
from chatflow.data.image_values import IMAGE_PARTS, given_image, held_image, is_embedded, looks_like_image
from chatflow.data.images import OPEN_SLOT, ImageSlot, image_part, parts_of
from chatflow.data.messages import is_message
from chatflow.data.values import BadRow, DataRow, Message, Messages, Warn, is_empty, parsed, shown

IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path", "image_urls", "image_url")
"""A row's images are in the first of these that has any."""
MARK = "<image>"
MAX_IMAGES = 1_000  # of one row
ANSWERS = ("completion", "chosen", "rejected")
_CHATS = frozenset((*STARTS, *COMPLETIONS, "rejected", "history", "preferred_output", "non_preferred_output"))
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_width", "resized_height")
_CONTAINER_IMAGE = re.compile(r"[a-z0-9][\w./-]*(?::\d+/[\w./-]+)?(?:@sha256)?:\w[\w.-]*")


class RowImages:
    """Reads the images of one source's rows into `store`. `index` gives that of the row which is being read."""

    def __init__(self, store: ImageStore, index: Callable[[], int], warn: Warn) -> None:
        self._store, self._index, self._warn = store, index, warn
        self.folder = "."
        """Where a relative path starts."""
        self.columns: dict[str, None] = {}
        """The columns that have held images."""
        self.are_named = self.has_marks = self.has_text_prompts = False
        """Whether some conversation gives an image its place, does so by `MARK`, or is a text with images."""
        self._labels: dict[str, tuple[int, Any]] = {}  # each column's first value that is no image, with its row
        self._slots: list[ImageSlot] = []  # of this row
        self._replaced: dict[int, tuple[Any, Any]] = {}  # by the `id` of a value of this row that holds pixels

    def read(self, given: DataRow, columns: Sequence[str], read_text: Callable[[DataRow], DataRow]) -> DataRow:
        """`columns` are those of the row's that have a name of `IMAGE_COLUMNS`. `read_text` makes the standard ones."""
        self._slots, self._replaced = [], {}
        chats = {name: self._in_chat(value) for name, value in given.items() if name.strip().lower() in _CHATS}
        row = read_text(given | chats)
        own, readings = list(self._slots), _readings(row)
        has_parts = bool(own) or any(_count(each, False) for each in readings)
        has_marks = not has_parts and bool(columns) and any(_count(each, True) for each in readings)
        column, slots = self._in_columns(row, columns, has_parts or has_marks)
        if has_marks and not column and not all(is_empty(row[name]) for name in columns):
            has_marks = False  # beside a container's image
        if has_parts or has_marks or slots:
            self._place(row, column, slots, own, has_parts, has_marks)
        self.are_named |= has_parts or has_marks
        self.has_marks |= has_marks
        if self._slots and is_empty(row.get("images")):
            row["images"] = max(map(_slots_in, _readings(row)), key=len)
        row.update({name: self._without_pixels(value) for name, value in row.items()})
        return row

    def finish(self) -> None:
        """In a column that has images, a value that is none is most likely a missing file. The check will say so."""
        for name, (index, value) in self._labels.items():
            if name in self.columns:
                self._store.add(given_image(value, self.folder), index, 1)

    def _slot(self, value: Any) -> ImageSlot:
        if len(self._slots) == MAX_IMAGES:
            raise BadRow(f"this row has over {MAX_IMAGES:,} images, which is the limit; split or remove it")
        if isinstance(value, dict) and (key := next((key for key in _SIZE_KEYS if value.get(key)), None)):
            self._warn(f'an image\'s "{key}" is not used; data.image_processor_kwargs sets the size for all images')
        held = held_image(value)
        if isinstance(held, ImageSlot):
            return held
        self._slots.append(
            slot := self._store.add(given_image(value, self.folder), self._index(), len(self._slots) + 1)
        )
        if is_embedded(held):
            self._replaced |= {id(each): (each, slot) for each in (held, value) if not _is_part(each)}
        return slot

    def _in_chat(self, given: Any) -> Any:
        """A column's messages with a slot in each image's part. A value that has no such part is returned itself."""
        value = parsed(given) if isinstance(given, str) and "image" in given else given
        if isinstance(value, list):
            new: Any = [self._in_chat(each) for each in value]
        elif is_message(value):
            key = "content" if value.get("content") is not None else "value"
            new = value | {key: self._in_content(value[key])} if isinstance(value.get(key), list) else value
        elif isinstance(value, dict) and "messages" in value:
            new = value | {"messages": self._in_chat(value["messages"])}
        elif isinstance(value, dict) and isinstance(value.get("content"), list):  # as the library's `Sequence` has it
            new = value | {"content": [self._in_content(each) for each in value["content"]]}
        else:
            return given
        if new == value:
            return given
        self._replaced[id(given)] = given, new
        return new

    def _in_content(self, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return [
            image_part(OPEN_SLOT if held_image(part) is None else self._slot(part)) if _is_part(part) else part
            for part in content
        ]

    def _in_columns(self, row: DataRow, columns: Sequence[str], are_named: bool) -> tuple[str | None, list[ImageSlot]]:
        """The column that has the row's images, and their slots, which take their place in it."""
        found, slots = None, []
        for name in sorted(columns, key=lambda name: IMAGE_COLUMNS.index(name.strip().lower())):
            if is_empty(value := parsed(row[name])) or is_container(value):
                continue
            values = [each for each in (value if isinstance(value, list) else [value]) if not is_empty(each)]
            if found:
                if name.strip().lower() == "image":
                    self._warn(f'the model does not see the column "{name}", since the row has "{found}"')
            elif any(looks_like_image(each, self.folder) for each in values) or (are_named and not self._slots):
                found, slots = name, [self._slot(each) for each in values]
                new = slots if isinstance(value, list) or name == "images" else slots[0]
                if isinstance(row[name], str) and value is not row[name]:
                    self._replaced[id(row[name])] = row[name], new
                row[name], self.columns[name] = new, None
            else:
                if name not in self._labels and isinstance(values[0], str | list | dict):
                    self._warn(
                        f'the column "{name}" holds {shown(values[0])}, which is no image and names no file, '
                        "so the model does not see it"
                    )
                self._labels.setdefault(name, (self._index(), values[0]))
        return found, slots

    def _place(
        self,
        row: DataRow,
        column: str | None,
        slots: list[ImageSlot],
        own: list[ImageSlot],
        has_parts: bool,
        has_marks: bool,
    ) -> None:
        self.has_text_prompts |= isinstance(row["prompt"], str)
        wanted = max(_count(each, has_marks) for each in _readings(row))
        if (has_parts or has_marks) and wanted != len(slots) and (wanted or set(slots) != set(own)):
            places = _counted(wanted, f"{MARK} mark" if has_marks else 'empty "image" part')
            held = f'"{column}" holds {_counted(len(slots), "image")}' if column else "the row has no images"
            raise BadRow(f"the conversation has {places}, but {held}; give one image for each, in order")
        for each in (row, *([row.example] if isinstance(row, DualRow) else [])):
            prompt, left = as_chat(each["prompt"]), iter(slots)
            is_named = has_parts or has_marks
            each["prompt"] = _filled(prompt, left, has_marks) if is_named else _with_images_first(prompt, slots)
            rest = list(left)
            for name in _answers(each):
                each[name] = _filled(as_answer(each[name]), iter(rest), has_marks)
        if isinstance(row, DualRow) and not _slots_in(row["prompt"]) and (first := _slots_in(row.example["prompt"])):
            row["prompt"] = _with_images_first(row["prompt"], first)  # a prompt that repeats the conversation's text

    def _without_pixels(self, value: Any) -> Any:
        """Other columns hold pixels too: those that `data.columns` has copied, and a dataset's further images."""
        if id(value) in self._replaced:
            return self._replaced[id(value)][1]
        if isinstance(value, list):
            return [self._without_pixels(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):
            from chatflow.data.image_decoding import is_image

            if is_image(value["bytes"]):
                return self._slot(value)
        return {key: self._without_pixels(each) for key, each in value.items()}


def is_container(value: Any) -> bool:
    """Rows for coding agents name a container's image in such a column, as in `python:3.12`."""
    if not isinstance(value, str) or len(value) > 1000 or is_embedded(value):
        return False
    return bool(_CONTAINER_IMAGE.fullmatch(value)) and not mimetypes.guess_type(f"x/{value}")[0]


def has_mark(row: DataRow) -> bool:
    return any(_count(each, True) for each in _readings(row))


def make_chat(row: DataRow) -> None:
    """Turns a row's text prompt, and its answers, into messages."""
    if isinstance(row["prompt"], str):
        row.update({name: as_answer(row[name]) for name in _answers(row)}, prompt=as_chat(row["prompt"]))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    return str(kind) in IMAGE_PARTS or (kind is None and any(value.get(key) for key in ("image", "image_url")))


def _answers(row: DataRow) -> list[str]:
    is_pair = row.get("chosen") is not None and row.get("rejected") is not None
    return [name for name in ANSWERS[: 3 if is_pair else 1] if row.get(name) is not None]


def _readings(row: DataRow) -> list[Messages]:
    """Each whole conversation that a flow can make of a row."""
    rows = [row, row.example] if isinstance(row, DualRow) else [row]
    return [
        as_chat(each["prompt"]) + answer
        for each in rows
        for answer in [as_answer(each[name]) for name in _answers(each)] or [[]]
    ]


def _pieces(message: Message, by_marks: bool) -> list[dict[str, Any]]:
    content = message["content"]
    if not by_marks or message["role"] == "assistant" or not isinstance(content, str):
        return parts_of(content)
    pieces = filter(None, re.split(f"({MARK})", content))
    return [image_part(OPEN_SLOT) if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def _count(messages: Messages, by_marks: bool) -> int:
    """How many places wait for an image."""
    return sum(part.get("image") == OPEN_SLOT for message in messages for part in _pieces(message, by_marks))


def _slots_in(messages: Messages) -> list[ImageSlot]:
    return [part["image"] for message in messages for part in parts_of(message["content"]) if "image" in part]


def _filled(messages: Messages, slots: Iterator[ImageSlot], by_marks: bool) -> Messages:
    def fill(part: dict[str, Any]) -> dict[str, Any]:
        return image_part(next(slots)) if part.get("image") == OPEN_SLOT else part

    return [
        each | {"content": list(map(fill, _pieces(each, by_marks)))} if _count([each], by_marks) else each
        for each in messages
    ]


def _with_images_first(prompt: Messages, slots: Sequence[ImageSlot]) -> Messages:
    """As in TRL, images without a place of their own open the user's first message."""
    at = next((at for at, message in enumerate(prompt) if message["role"] == "user"), None)
    if at is None:
        raise BadRow("the prompt has no message of the user, to which its images could go; add one")
    content = [*map(image_part, slots), *parts_of(prompt[at]["content"])]
    return [*prompt[:at], prompt[at] | {"content": content}, *prompt[at + 1 :]]
