"""chatflow's own version."""

import importlib.metadata
import tomllib
from pathlib import Path


def own_version() -> str:
    """The installed version, or that in `pyproject.toml` for a checkout that was never installed."""
    try:
        return importlib.metadata.version("chatflow")
    except importlib.metadata.PackageNotFoundError:
        project = Path(__file__).parents[2] / "pyproject.toml"
        return str(tomllib.loads(project.read_text())["project"]["version"]) if project.is_file() else "unknown"
