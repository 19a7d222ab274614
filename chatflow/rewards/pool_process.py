"""One process of a reward function's pool: it loads the function, and calls it on its main thread for each request.

Results are read here, so only plain numbers and text go back. Nothing here imports torch, NumPy or Ray.
"""

import asyncio
import contextvars
import faulthandler
import hashlib
import importlib.util
import inspect
import os
import pickle
import random
import socket
import sys
import sysconfig
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from chatflow.config.source import load_object, user_traceback
from chatflow.records.errors import Refused
from chatflow.records.header import MetricSum
from chatflow.rewards.results import BadResult, CallLog, RowScore, read_result
from chatflow.rewards.signatures import Signature

_PACKAGE = str(Path(__file__).parent.parent)


class Setup(NamedTuple):
    """The first message to a process: the function to load, and its place in the config."""

    reference: str
    params: dict[str, Any]
    key: str
    pickled: bytes | None = None  # the function, if it cannot be imported
    uses_math_verify: bool = False  # for a built-in function, whose source is not searched for that name


class Request(NamedTuple):
    """One call of the function, on `rows` rows. `values` has each argument's value for each of them."""

    values: dict[str, list[Any]]
    rows: int
    trainer_state: Any
    seed: int


class FailedInPool(Exception):
    """An exception of the function, as the name of its type and the text of its traceback."""

    def __init__(self, kind: str, traceback: str) -> None:
        super().__init__(kind, traceback)
        self.kind, self.traceback = kind, traceback


class Reply(NamedTuple):
    """How a call ended, and what it passed to `cf.log` and `cf.stop`."""

    outcome: list[RowScore] | BadResult | FailedInPool
    metrics: dict[str, MetricSum]
    stop_reasons: list[str]


def send(connection: socket.socket, message: Any) -> None:
    """Pickles twice, so that a message which cannot be opened still leaves the stream at the start of the next."""
    connection.sendall(pickle.dumps(pickle.dumps(message)))


def receive(stream: IO[bytes]) -> bytes:
    """The next message, still pickled. Raises `EOFError` if the other end has gone."""
    try:
        message: bytes = pickle.load(stream)
    except (pickle.UnpicklingError, ConnectionError):
        raise EOFError from None
    return message


def serve(descriptor: int) -> None:
    """Answers a `Setup` with the digests of the user's files or with a refusal, and then each `Request`."""
    faulthandler.enable()  # a crash then prints where the function was
    os.set_inheritable(descriptor, False)
    own_pid = os.getpid()
    connection = socket.socket(fileno=descriptor)
    with connection, connection.makefile("rb") as stream, suppress(EOFError, ConnectionError):
        try:
            function = _LoadedFunction(pickle.loads(receive(stream)))
        except (Exception, SystemExit) as error:
            send(connection, str(error) if isinstance(error, Refused) else user_traceback(error))
            return
        send(connection, function.digests)
        while True:
            reply = function.answer(receive(stream))
            if os.getpid() != own_pid:  # the function forked, and both copies returned
                os._exit(0)
            send(connection, reply)


class _LoadedFunction:
    """The function in its process, with one event loop for all its calls, as an async client needs."""

    def __init__(self, setup: Setup) -> None:
        known = set(sys.modules)
        self._call: Callable[..., Any] = (
            pickle.loads(setup.pickled) if setup.pickled else load_object(setup.reference, setup.key)
        )
        self._signature = Signature(self._call, setup.params, setup.key)
        self._runner = asyncio.Runner()
        sources = {file: Path(file).read_bytes() for file in _users_files(sys.modules.keys() - known)}
        self.digests = {file: hashlib.sha256(source).hexdigest() for file, source in sources.items()}
        # A function may import these only as it runs. That would count against its timeout, in every new process.
        code = b"".join([*sources.values(), setup.pickled or b""])
        if setup.uses_math_verify or "math_verify" in sys.modules or b"math_verify" in code:
            _warm_up_math_verify()
        if b"chatflow" in code:
            importlib.import_module("chatflow.flow.call")

    def answer(self, pickled: bytes) -> Reply:
        log = CallLog()
        with _collecting_reports() as reports:
            try:
                request: Request = pickle.loads(pickled)
                _seed(request.seed)
                positional, keywords = self._signature.arguments(request.values, request.trainer_state, log)
                result = self._call(*positional, **keywords)
                if inspect.isawaitable(result):
                    result, failure = self._runner.run(_settled(result), context=contextvars.copy_context())
                    if failure:
                        return Reply(failure, *reports)
            except BaseException as error:
                return Reply(_failure(error), *reports)
        try:
            return Reply(read_result(result, request.rows, log, self._signature.per_sample), *reports)
        except BadResult as bad:
            return Reply(bad, *reports)


async def _settled(result: Awaitable[Any]) -> tuple[Any, FailedInPool | None]:
    """Catches an error inside the event loop, so that its traceback starts in the user's code."""
    try:
        return await result, None
    except BaseException as error:
        return None, _failure(error)


def _failure(error: BaseException) -> FailedInPool:
    return FailedInPool(type(error).__qualname__, user_traceback(error))


def _users_files(modules: set[str]) -> list[str]:
    """The source files of these modules that are not installed, and so may be edited during a run."""
    installed = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), _PACKAGE)
    files = [str(inspect.getattr_static(sys.modules[name], "__file__", "")) for name in modules]
    folders = tuple(f"{folder}/" for folder in installed)
    return [file for file in files if file.endswith(".py") and not file.startswith(folders) and os.path.isfile(file)]


def _warm_up_math_verify() -> None:
    """Makes math-verify build its parser's tables, which it does in its first parse and which takes long."""
    if importlib.util.find_spec("math_verify"):
        from math_verify import parse, verify

        verify(parse(r"$\frac{1}{2} + \sqrt{x}$"), parse("$x^{0.5} + 0.5$"))


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def _collecting_reports() -> Iterator[tuple[dict[str, MetricSum], list[str]]]:
    """Collects what the block passes to `cf.log` and `cf.stop`. Those are slow to import, so only their users pay."""
    if "chatflow.flow.call" not in sys.modules:
        yield {}, []
        return
    from chatflow.flow.call import Call, running

    reasons: list[str] = []
    with running(call := Call("pool", 0, stop_reasons=reasons)):
        yield call.metrics, reasons
