"""Chooses the code and data that travel to Kubernetes beside a config."""

import ast
import glob
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chatflow.compiler.preflight import JobSpec
from chatflow.data.image_sources import ImageFile
from chatflow.job.shared_images import images_to_try
from chatflow.records.errors import Refused

VOLUME_MOUNT = "/mnt/chatflow"
CONFIG_MAP_BYTES = 1_000_000  # Kubernetes allows 1 MiB
IN_THE_IMAGE = {
    *("accelerate", "chatflow", "deepspeed", "huggingface_hub", "networkx", "numpy", "psutil", "pyarrow", "pydantic"),
    *("ray", "requests", "rich", "safetensors", "tenacity", "tokenizers", "torch", "transformers", "xxhash", "yaml"),
    *("PIL", "aiohttp", "botocore", "datasets", "math_verify", "mcp", "mlflow", "peft", "tensorboard", "wandb"),
    *("azure", "cloudpickle"),
    *sys.stdlib_module_names,
}
SANDBOX_NEEDS = (
    "the printed pods forbid what the sandbox does, so they will refuse the run; in the head and the workers, set "
    "hostUsers: false, procMount: Unmasked, and a seccompProfile and an appArmorProfile of type Unconfined"
)


def refuse_absent(paths: dict[str, str], folders: Sequence[Path]) -> None:
    """Refuses a path in one of the project's `folders` at which nothing is. Any other path may be in the image."""
    for key, path in paths.items():
        own = any(path.startswith((f"{folder}/", f"{glob.escape(str(folder))}/")) for folder in folders)
        if own and not (Path(path).is_relative_to(VOLUME_MOUNT) or os.path.exists(path) or _data_files(path)):
            raise Refused(
                f"{key}: there is no {path}; correct it, or put it on the volume and name it under {VOLUME_MOUNT}"
            )


def images_left_behind(job: JobSpec) -> list[str]:
    """A warning if the data names images by paths that are not on the volume. The ConfigMap takes none of those."""
    for image in images_to_try(job):
        if isinstance(image.source, ImageFile) and not Path(image.source.path).is_relative_to(VOLUME_MOUNT):
            return [
                f"data: images such as {image.source} do not travel, so the pods will refuse the run unless they "
                f"have them; put the data and its images on the volume, and name the data under {VOLUME_MOUNT}"
            ]
    return []


def pack(paths: dict[str, str], values: dict[str, Any], room: int, warnings: list[str]) -> dict[str, bytes]:
    """The files for the ConfigMap, by their place under its mount, and of at most `room` bytes together.

    `paths` are the config's inputs by key. Those that are packed are changed to their new places in `values`.
    """
    paths = {key: path for key, path in paths.items() if not Path(path).is_relative_to(VOLUME_MOUNT)}
    code = {key: path for key, path in paths.items() if not key.endswith(".path")}
    moved = {key: os.path.realpath(path) for key, path in code.items() if os.path.isfile(path)}
    files = _with_neighbours([Path(path) for path in moved.values()], warnings)
    if _size(files) > room:
        raise Refused(
            f"the config and its code exceed the {CONFIG_MAP_BYTES:,} bytes of a ConfigMap; "
            "install the code in the image, and name it as MODULE:NAME"
        )
    for key, path in paths.items():
        if key in moved:
            continue
        found = _data_files(path) if key.startswith("data.") else set()
        if found and _size(files | found) <= room:
            files |= found
            moved[key] = path
        else:
            reason = "is too large to travel" if found or os.path.exists(path) else "is not on this machine"
            warnings.append(
                f"{key}: {path} {reason}, so the pods will refuse the run unless the image has it there; "
                f"put it on the volume and name it under {VOLUME_MOUNT}"
            )
    if not files:
        return {}

    def prefix(path: str, root: Path) -> str:
        return (str(root) if os.path.exists(path) else glob.escape(str(root))).rstrip("/") + "/"

    # One root for all, so that the files keep their places relative to each other.
    root = Path(os.path.commonpath([file.parent for file in files]))
    while not all(path.startswith(prefix(path, root)) for path in moved.values()):
        root = root.parent
    for key, path in moved.items():
        *parents, last = key.split(".")
        section: Any = values
        for part in parents:
            section = section[int(part)] if part.isdecimal() else section[part]
        function = section[last].removeprefix(paths[key])
        section[last] = f"files/{path.removeprefix(prefix(path, root))}{function}"
    return {f"files/{file.relative_to(root)}": _read(file) for file in sorted(files)}


def _size(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise Refused(f"cannot read {file}: {error.strerror}") from None


def _data_files(path: str) -> set[Path]:
    if os.path.isfile(path):
        return {Path(path)}
    pattern = f"{glob.escape(path)}/**" if os.path.isdir(path) else path
    return {Path(match) for match in glob.glob(pattern, recursive=True) if os.path.isfile(match)}


def _with_neighbours(named: list[Path], warnings: list[str]) -> set[Path]:
    """The `named` source files, with those beside them that they import or name as a script. Runs none of them."""
    folders = list(dict.fromkeys(file.parent for file in named))  # each of these ends up on sys.path
    files: set[Path] = set()
    pending, notes = list(named), []
    while pending:
        if (file := pending.pop()) in files:
            continue
        files.add(file)
        try:
            tree = ast.parse(_read(file), str(file))
        except (SyntaxError, ValueError) as error:
            raise Refused(f"{file} is not valid Python: {error}") from None
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                if scripts := _scripts_in(node.value, file.parent):
                    pending += scripts
                    folders += [script.parent for script in scripts if script.parent not in folders]
                elif os.path.isfile(file.parent / node.value):
                    notes.append(
                        f"{file} mentions {node.value}, which does not travel; if the code opens it, put it in the "
                        f"image, or on the volume under {VOLUME_MOUNT}"
                    )
            elif isinstance(node, ast.Attribute) and node.attr == "Sandbox":
                notes.append(f"{file} uses cf.Sandbox, and {SANDBOX_NEEDS}")
            elif isinstance(node, ast.Import | ast.ImportFrom):
                level = node.level if isinstance(node, ast.ImportFrom) else 0
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
                for parts in (f"{start}{alias.name}".split(".") for alias in node.names):
                    if level or parts[0] not in IN_THE_IMAGE:
                        found = _module_files(file.parents[level - 1 : level] if level else folders, parts)
                        pending += found
                        if not found and not level:
                            notes.append(f"{file} imports {parts[0]}, which the image must provide")
    warnings += dict.fromkeys(notes)
    return files


def _scripts_in(text: str, folder: Path) -> list[Path]:
    """The Python files below `folder` that a string runs, as "agent.py" and "python agent.py -v" do in a command."""
    words = text.split() if text.startswith("python") else [text]
    paths = [Path(os.path.normpath(folder / word)) for word in words if word.endswith(".py")]
    return [path for path in paths if path.is_relative_to(folder) and os.path.isfile(path)]


def _module_files(folders: Sequence[Path], parts: list[str]) -> list[Path]:
    """The files that importing the dotted name `parts` would run."""
    stems = [folder.joinpath(*parts[: depth + 1]) for folder in folders for depth in range(len(parts))]
    return [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]
