"""`chatflow init`: copies a shipped recipe into a folder."""

import re
from importlib.resources import files
from pathlib import Path

from chatflow.records.errors import Refused, suggest

_NAMED_FILE = re.compile(r"[\w./-]+\.(?:jsonl|py)\b")  # the data and code that are copied with a recipe
_SCHEMA = "config.schema.json"


def _recipes_folder() -> Path:
    try:
        return Path(str(files("chatflow.recipes")))
    except ModuleNotFoundError:  # a checkout that was never installed
        return Path(__file__).parents[2] / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _recipes_folder().glob("*.yaml"))


def write_recipe(name: str, folder: Path) -> Path:
    """Returns the config's path. Nothing is written if any of its files exists with other content."""
    if name not in recipe_names():
        raise Refused(f'there is no recipe "{name}"; {suggest(name, recipe_names())}')
    text = (_recipes_folder() / f"{name}.yaml").read_text(encoding="utf-8")
    contents = {
        folder / "config.yaml": f"# yaml-language-server: $schema=./{_SCHEMA}\n{text}".encode(),
        folder / _SCHEMA: files("chatflow.config").joinpath("schema.json").read_bytes(),
    }
    for path in _NAMED_FILE.findall(text):
        if (source := _recipes_folder() / path).is_file():
            contents[folder / path] = source.read_bytes()
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise Refused(f"{path} exists and would be overwritten; choose another folder")
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise Refused(f"cannot write {error.filename}: {error.strerror}; choose another folder") from None
    return folder / "config.yaml"
