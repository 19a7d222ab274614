"""The errors that a user sees. Each message says what was wrong, where, and what to do."""

import difflib
from collections.abc import Iterable

from chatflow.records.groups import GroupId


class ChatflowError(Exception):
    """An error whose message is complete without a traceback of chatflow's own code."""


class Refused(ChatflowError):
    """Bad input, found before any work was done. Exit status 2."""


class RunFailed(ChatflowError):
    """A failure while running. Exit status 1."""


class Stopped(RunFailed):
    """A signal stopped the run before its last step. That is no error, but the exit status is 1."""


class TaskFailed(RunFailed):
    """The code that a worker ran for a task has raised an error. `step`, `node` and `chunk` are the task's id."""

    def __init__(self, message: str, step: int = 0, node: str = "", chunk: int = 0) -> None:
        super().__init__(message)
        self.step, self.node, self.chunk = step, node, chunk


class WorkerLost(RunFailed):
    """A worker died or hung, through no fault of the code it ran. The job may replace its worker group."""

    def __init__(
        self,
        message: str,
        group_id: GroupId,
        *,
        ranks: tuple[int, ...] = (),
        inputs_lost: bool = False,
        starting: bool = False,
        unplaced: bool = False,
        advice: str = "",
    ) -> None:
        super().__init__(message)
        self.group_id = group_id
        self.ranks = ranks  # those to replace, where the group's other replicas can stay
        self.unplaced = unplaced  # it never started, as when its pool lacks a device
        self.inputs_lost = inputs_lost
        self.starting = starting
        self.advice = advice  # for when the job gives up


class ProcessDied(RunFailed):
    """A process that a rank had started and depends on, such as vLLM's, was killed. The rank counts as lost."""


class SandboxFailed(RunFailed):
    """The sandbox could not run some code, through no fault of that code. In a run, the sample is left unscored."""


class OutOfMemory(WorkerLost):
    """A worker ran out of memory, and a budget has been lowered. Replacing its worker group counts as no restart."""


class RestoredDamage(WorkerLost):
    """A worker has met damage in the checkpoint that it was loading. Replacing its group counts as no restart."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Advice on an unknown name: the known one that was probably meant, or every choice if none is close."""
    choices = sorted(known)
    if close := difflib.get_close_matches(name, choices, n=1):
        # A name that was cut short is likelier than a mistyped one: "h100" means "h100-80gb", and not "h200".
        completions = [choice for choice in choices if choice.startswith(name)]
        return f'did you mean "{min(completions, key=len, default=close[0])}"?'
    return f"choose from {', '.join(choices)}" if choices else "there are none to choose from"
