"""Loads the config that a command names, which may be that of a run in an object store."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chatflow.cli.recipes import recipe_names
from chatflow.config.addresses import is_uri, without_credentials
from chatflow.config.load import load_config
from chatflow.config.schema import Config
from chatflow.records.errors import Refused
from chatflow.records.run_files import CONFIG


def named_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Sequence[str] = (),
    *,
    needs_secrets: bool = True,
) -> Config:
    """As `load_config`, and `source` may also be the URI of a run's `config.yaml`, which is all that a fork has."""
    if not (isinstance(source, str) and is_uri(source)):
        if isinstance(source, str | os.PathLike):
            _refuse_near_misses(Path(source))
        return load_config(source, overrides, needs_secrets=needs_secrets)
    from chatflow.job.stored_runs import stored_config
    from chatflow.storage.folder import Folder

    run, found = re.subn(rf"/{re.escape(CONFIG)}(?=\?|$)", "", source, count=1)
    if not found:
        raise Refused(
            f"{without_credentials(source)}: only a run's {CONFIG} is read from an object store; "
            f"name it as RUN_DIR/{CONFIG}, or copy the config to a file"
        )
    # The stored `output_dir` lacks the credentials that this URI may have.
    return stored_config(Folder(run), [f"output_dir={json.dumps(run)}", *overrides], needs_secrets=needs_secrets)


def _refuse_near_misses(path: Path) -> None:
    """Says what to write for a project's folder or a recipe's name, which are easily given in place of a config."""
    if os.path.isfile(path / CONFIG):
        raise Refused(f"{path} is a folder; name the config in it, {shlex.quote(str(path / CONFIG))}")
    if str(path) in recipe_names() and not os.path.exists(path):
        raise Refused(
            f"{path} is a recipe; write it into a folder with `chatflow init {path} DIR`, and name DIR/{CONFIG}"
        )
