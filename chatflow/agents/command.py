"""`Command`, an agent that is a program: one process for each episode."""

import base64
import json
import math
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any

from chatflow import keeper
from chatflow.agents.chat import Endpoint, proxy_exemption
from chatflow.agents.command_process import CommandProcess
from chatflow.config.paths import job_directory
from chatflow.config.scrubbing import scrub
from chatflow.records.errors import Refused
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range

_SHOWN_ERRORS = 2000  # characters of standard error, in a message
_LONGEST_REWARD = 400  # characters
_PYTHON = ("python", "python3")
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".cjs", ".mjs", ".ts", ".rb", ".pl")
_INTERPRETER = re.compile(r"python[\d.]*|(ba|da|z)?sh|node|ruby|perl")
# The providers' variables, less those that hold neither a credential nor an address.
_PROVIDER_VARIABLE = re.compile(
    r"(AZURE_OPENAI|OPENAI|ANTHROPIC|CLAUDE_CODE_USE)_(?!AGENTS_|LOG$|(.*_)?MODEL(_NAME)?$).*"
)
_RANK_VARIABLE = re.compile(
    r"((LOCAL|GROUP|NODE|ROLE|CROSS)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|MASTER_(ADDR|PORT)|DS_ACCELERATOR"
    r"|TORCHELASTIC_.*"
)


class CommandFailed(Exception):
    """The command gave no reward."""


class Command:
    """An agent that is a program, in any language. Each episode starts it anew, and ends all that it leaves behind.

    It finds the endpoint in the usual `OPENAI_*` and `ANTHROPIC_*` variables, and the row as JSON on standard input.
    The last line that it prints is the reward: a number, or `null` or `None` for unscored.

        seqs = models.actor.generate(batch, n=8, agent=cf.Command(["python", "my_agent.py"]))

    `python` is the interpreter that runs chatflow. The command runs in the folder of the file that made it, or in the
    working directory if the files that it names are only there. `cwd` is another folder, which is looked for in the
    same way. `env` has further variables.
    """

    def __init__(
        self,
        args: str | Sequence[str | os.PathLike[str]],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.args, self.env = _arguments(args), {str(name): str(value) for name, value in (env or {}).items()}
        made_in = sys._getframe(1).f_globals.get("__file__")  # a notebook has none
        folders = [*([Path(made_in).resolve().parent] if made_in else []), Path.cwd().resolve()]
        if cwd is not None:
            looked_in = list(dict.fromkeys(folder / Path(cwd).expanduser() for folder in folders))
            if not (folders := [folder for folder in looked_in if folder.is_dir()]):
                raise Refused(f"{self}: cwd: there is no folder {' or '.join(map(str, looked_in))}")
        self._folder = str(max(folders, key=lambda folder: _files_named(self.args, folder)))
        self._job_directory = job_directory()
        self._require_program(" or ".join(dict.fromkeys(map(str, folders))))

    def __repr__(self) -> str:
        return scrub(f"cf.Command({self.args!r:.200})")

    async def __call__(self, row: Mapping[str, Any], endpoint: Endpoint) -> float | None:
        """Plays one episode. However it ends, also by cancellation, its processes are gone by then."""
        program, *arguments = map(self._on_this_node, self.args)
        own = {name: self._on_this_node(value) for name, value in self.env.items()}
        try:
            process = CommandProcess(
                [sys.executable if program in _PYTHON else program, *arguments],
                self._on_this_node(self._folder),
                _environment(own, endpoint),
                json.dumps(_jsonable(row)).encode() + b"\n",
            )
        except OSError as error:
            raise CommandFailed(f"{self} cannot start on {socket.gethostname()}: {error}") from None
        status = await process.finish()
        try:
            return _reward(status, process.stdout.text())
        except ValueError as problem:
            errors = scrub(process.stderr.text()).strip()[-_SHOWN_ERRORS:]
            message = f"{self} {problem}" + (f"\nIts standard error ended with:\n{errors}" if errors else "")
            # The key is random, and the message is stored with the sample.
            raise CommandFailed(message.replace(endpoint.api_key, "<the episode's key>")) from None

    def scripts(self) -> list[Path]:
        """The files of code that the command names, as far as can be told from its words."""
        words = [word for argument in self.args for word in (argument, *argument.split())]
        modules = [f"{word.replace('.', '/')}.py" for before, word in pairwise(self.args) if before == "-m"]
        paths = dict.fromkeys(
            Path(self._folder, word) for word in (*words, *modules) if word.endswith(_SCRIPT_SUFFIXES)
        )
        return [path for path in paths if os.path.isfile(path)]

    def _on_this_node(self, text: str) -> str:
        """Replaces the driver's path of a Ray job's working directory by this node's, which differs."""
        if self._job_directory is None:
            return text
        return text.replace(str(self._job_directory), str(job_directory() or self._job_directory))

    def _require_program(self, places: str) -> None:
        program, folder = self.args[0], Path(self._folder)
        if os.sep in program:
            if not (folder / program).is_file():
                raise Refused(f"{self}: there is no file {program}" + f" in {places}" * (not os.path.isabs(program)))
            if not os.access(folder / program, os.X_OK):
                raise Refused(f"{self}: {program} is not executable; run chmod +x on it, or name its interpreter first")
        elif program not in _PYTHON and not shutil.which(program, path=self.env.get("PATH")):
            remedy = "install it on every node, or give its path"
            if (folder / program).is_file():
                remedy = f"write ./{program}, or name its interpreter first"
            raise Refused(f"{self}: there is no program {program} on the PATH; {remedy}")
        script = next((argument for argument in self.args[1:] if argument not in ("-u", "-B", "-O", "-S")), "")
        is_script = (
            _INTERPRETER.fullmatch(Path(program).name) and script.endswith(_SCRIPT_SUFFIXES) and script[0] != "-"
        )
        if is_script and not (folder / script).exists():
            raise Refused(f"{self}: there is no file {script}" + f" in {places}" * (not os.path.isabs(script)))


def _arguments(args: Any) -> list[str]:
    words = None
    with suppress(TypeError, ValueError):
        given = shlex.split(args) if isinstance(args, str) else [args] if isinstance(args, os.PathLike) else args
        words = [str(each) if isinstance(each, int | float) else os.fsdecode(each) for each in given]
    if not words or not words[0] or any("\0" in word for word in words):
        raise Refused(f'cf.Command takes a program and its arguments, as in ["python", "agent.py"], not {args!r:.200}')
    if isinstance(args, str) and (operators := {"|", "&&", "||", ";", ">", ">>", "<"}.intersection(words)):
        raise Refused(f'cf.Command starts no shell, so {min(operators)} would be an argument; write ["sh", "-c", ...]')
    return [os.path.expanduser(words[0]), *words[1:]]


def _files_named(args: list[str], folder: Path) -> int:
    """How many words of a command name a file or a Python module in `folder`."""
    words = {*args, *(word for argument in args for word in re.split(r"""[\s="';]+""", argument))} - {""}
    forms = [(word, module := word.replace(".", "/"), f"{module}.py") for word in words]
    return sum(any(os.path.exists(folder / form) for form in each) for each in forms)


def _environment(own: Mapping[str, str], endpoint: Endpoint) -> dict[str, str]:
    """The worker's variables and the command's own, with the endpoint in place of any provider."""
    env = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # or the Agents SDK sends each episode to OpenAI
    env |= {k: v for k, v in os.environ.items() if not (_PROVIDER_VARIABLE.fullmatch(k) or _RANK_VARIABLE.fullmatch(k))}
    env |= own
    env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), endpoint.api_key)
    env |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), endpoint.base_url)
    env |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), endpoint.anthropic_base_url)
    return env | proxy_exemption(env)


def _jsonable(value: Any) -> Any:
    """`value` as strict JSON can hold it: NaN and infinity as null, bytes as base64, and dates in ISO format."""
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(_jsonable(key)): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_jsonable, value), key=repr)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return _jsonable(listed)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _reward(status: int, output: str) -> float | None:
    """The reward in a command's output. Raises `ValueError` with what the command did instead of giving one."""
    if killer := keeper.killing_signal(status):
        raise ValueError(f"was killed by {killer.name}")
    if status:
        raise ValueError(f"exited with status {status}")
    line = (output.strip().splitlines() or [""])[-1].strip()
    if line in ("null", "None"):
        return None
    with suppress(ValueError):
        if len(line) <= _LONGEST_REWARD and not is_out_of_range(reward := float(line)):
            return None if math.isnan(reward) else reward
    printed = f"printed {scrub(line)[-200:]!r} last" if line else "printed nothing"
    raise ValueError(f"{printed}; its last line must be the reward, which is {WITHIN_RANGE}, or null for unscored")
