"""`chatflow init`: copies a shipped recipe into a folder."""

import re
from importlib.resources import files
from pathlib import Path

from chatflow.records.errors import Refused, suggest

_BESIDE = re.compile(r"[\w./-]+\.(?:jsonl|py)\b")  # a file that a recipe names
_SCHEMA = "config.schema.json"


def _shelf() -> Path:
    try:
        return Path(str(files("chatflow.recipes")))
    except ModuleNotFoundError:  # a checkout that was never installed
        return Path(__file__).parents[2] / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _shelf().glob("*.yaml"))


def write_recipe(name: str, folder: Path) -> Path:
    """Returns the config's path. Nothing is written if any of its files exists with other content."""
    if name not in recipe_names():
        raise Refused(f'there is no recipe "{name}"; {suggest(name, recipe_names())}')
    text = (_shelf() / f"{name}.yaml").read_text(encoding="utf-8")
    contents = {
        folder / "config.yaml": f"# yaml-language-server: $schema=./{_SCHEMA}\n{text}".encode(),
        folder / _SCHEMA: files("chatflow.config").joinpath("schema.json").read_bytes(),
    }
    contents |= {
        folder / path: (_shelf() / path).read_bytes() for path in _BESIDE.findall(text) if (_shelf() / path).is_file()
    }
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
