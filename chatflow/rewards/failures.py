"""Describes the failure of a reward function's call, and ends the run unless the entry's `on_error` says otherwise."""

from collections.abc import Sequence

from chatflow.config.source import user_traceback
from chatflow.records.errors import RunFailed, SandboxFailed
from chatflow.rewards.endpoint import ServerError
from chatflow.rewards.kinds import RewardFunction
from chatflow.rewards.pool import Crashed
from chatflow.rewards.pool_process import FailedInPool
from chatflow.rewards.results import BadResult
from chatflow.rewards.signatures import Row
from chatflow.user_code import TimedOut

_WITHOUT_TRACEBACK = (BadResult, Crashed, ServerError, TimedOut)  # their messages complete a sentence after "it"
_SHOWN_PROMPTS = 8


def handle_failure(function: RewardFunction, rows: Sequence[Row], error: BaseException) -> str:
    """Raises `RunFailed`, unless such rows are to be left unscored. Then it returns the message for a warning."""
    message = failure_message(function, rows, error)
    if function.entry.on_error != "stop" or error_type(error) == SandboxFailed.__name__:
        return message
    if not (isinstance(error, BadResult) and len(rows) > 1):  # such a function would score no row at all
        message += "\nTo go on without such rows, set on_error: unscored."
    raise RunFailed(message) from error


def failure_message(function: RewardFunction, rows: Sequence[Row], error: BaseException) -> str:
    """Names the function, the rows of the call that failed, and the error."""
    indices = list(dict.fromkeys(str(row["prompt_index"]) for row in rows))
    where = f"prompt_index {', '.join(indices[:_SHOWN_PROMPTS])}{', ...' if len(indices) > _SHOWN_PROMPTS else ''}"
    if len(rows) == 1:
        where += f" (completion {rows[0]['text'][:80]!r})"
    if isinstance(error, _WITHOUT_TRACEBACK):
        return f"{function.label} failed on {where}: it {error}"
    if isinstance(error, SandboxFailed):
        return f"{function.label} failed on {where}: {error}"
    return f"{function.label} failed on {where}:\n{_traceback(error)}"


def short_cause(error: BaseException) -> str:
    """Why a call failed, without the traceback, whose paths differ from one machine to the next."""
    cause = f"it {error}" if isinstance(error, _WITHOUT_TRACEBACK) else _traceback(error).splitlines()[-1]
    return cause.encode(errors="backslashreplace").decode()


def error_type(error: BaseException) -> str:
    """The name of the error's class, which is all that a pool's process sends of that."""
    return error.kind if isinstance(error, FailedInPool) else type(error).__qualname__


def _traceback(error: BaseException) -> str:
    return error.traceback if isinstance(error, FailedInPool) else user_traceback(error)
