"""Takes the images out of a row's columns and messages into a store, and leaves a slot for each."""

from collections.abc import Callable, Sequence
from typing import Any

from chatflow.data.formats import CHATS
from chatflow.data.image_places import IMAGE_TAG, open_places, place, placed_slots
from chatflow.data.image_store import ImageStore
from chatflow.data.image_values import (
    given_image,
    held_image,
    is_container,
    is_embedded,
    is_image_part,
    looks_like_image,
)
from chatflow.data.images import OPEN_SLOT, ImageSlot, image_part
from chatflow.data.messages import is_message
from chatflow.data.values import BadRow, DataRow, Warn, is_empty, parsed, shown

IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path", "image_urls", "image_url")
"""A row's images are in the first of these that has any."""
MAX_IMAGES = 1_000  # of one row
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_width", "resized_height")


class RowImages:
    """A reader of one source's images into `store`. `index()` is the index of the row that is being read."""

    def __init__(self, store: ImageStore, index: Callable[[], int], warn: Warn) -> None:
        self._store, self._index, self._warn = store, index, warn
        self.folder = "."
        """Where a relative path starts."""
        self.columns: dict[str, None] = {}
        """The columns that have held images."""
        self.are_named = False
        """Whether some conversation says where an image goes, by a part or by `IMAGE_TAG`."""
        self.has_tags = False
        """Whether one does so by `IMAGE_TAG`."""
        self.has_text_prompts = False
        """Whether some row with images has a prompt that is text."""
        self._labels: dict[str, tuple[int, Any]] = {}  # each column's first value that is no image, with its row
        self._slots: list[ImageSlot] = []  # of this row
        self._replaced: dict[int, tuple[Any, Any]] = {}  # by the `id` of a value of this row that holds pixels

    def read(self, given: DataRow, columns: Sequence[str], read_text: Callable[[DataRow], DataRow]) -> DataRow:
        """`columns` are those of the row's that have a name of `IMAGE_COLUMNS`. `read_text` makes the standard ones."""
        self._slots, self._replaced = [], {}
        chats = {name: self._in_chat(value) for name, value in given.items() if name.strip().lower() in CHATS}
        row = read_text(given | chats)
        own = list(self._slots)
        has_parts = bool(own or open_places(row, by_tags=False))
        has_tags = not has_parts and bool(columns and open_places(row, by_tags=True))
        column, slots = self._in_columns(row, columns, has_parts or has_tags)
        if has_tags and not column and not all(is_empty(row[name]) for name in columns):
            has_tags = False  # beside a container's image
        if has_parts or has_tags:
            _check_count(open_places(row, has_tags), has_tags, column, slots, own)
        if has_parts or has_tags or slots:
            self.has_text_prompts |= isinstance(row["prompt"], str)
            place(row, slots, are_named=has_parts or has_tags, by_tags=has_tags)
        self.are_named |= has_parts or has_tags
        self.has_tags |= has_tags
        if self._slots and is_empty(row.get("images")):
            row["images"] = placed_slots(row)
        row.update({name: self._without_pixels(value) for name, value in row.items()})
        return row

    def finish(self) -> None:
        """In a column with images, a value that is no image is likely a missing file. The store will refuse it."""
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


def _check_count(wanted: int, by_tags: bool, column: str | None, slots: list[ImageSlot], own: list[ImageSlot]) -> None:
    """The `slots` of a `column` must fill the `wanted` places, or else repeat the conversation's `own` images."""
    if wanted != len(slots) and (wanted or set(slots) != set(own)):
        places = _counted(wanted, f"{IMAGE_TAG} tag" if by_tags else 'empty "image" part')
        held = f'"{column}" holds {_counted(len(slots), "image")}' if column else "the row has no images"
        raise BadRow(f"the conversation has {places}, but {held}; give one image for each, in order")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_part(value: Any) -> bool:
    """A dataset may also leave out the `type` of an image's part, as Qwen's examples do."""
    is_untyped = isinstance(value, dict) and value.get("type") is None
    return bool(value.get("image") or value.get("image_url")) if is_untyped else is_image_part(value)
