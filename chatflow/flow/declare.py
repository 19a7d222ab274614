"""The decorators that turn plain functions into a flow's ops and losses."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, overload

from chatflow.flow.graph import Scope
from chatflow.flow.placeholder import FlowError
from chatflow.flow.trace import active_trace

F = TypeVar("F", bound=Callable[..., Any])
Unit = Literal["token", "row", "group"]


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise FlowError(f"{name} is {value!r}; write {name}= with one of {', '.join(map(repr, choices))}")


def op(
    function: None = None, /, *, scope: Scope | None = None, seeded: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function a node of the flow. It runs on a worker that occupies no device.

    With scope "row" it is called with one row's values. With "group" or "batch" it is called with the
    columns of one prompt's samples, or of the whole step, and returns a value for each row.

    The random generators are seeded before each call, so that what it draws repeats on any worker. An op that
    draws nothing can save that time with `seeded=False`.

        @cf.op(scope="row")
        def shorter_is_better(score, text):
            return score - 0.001 * len(text)
    """
    if function is not None or scope is None:
        raise FlowError('an op says what it must see at once: @cf.op(scope="row"), "group" or "batch"')
    check_choice("scope", scope, get_args(Scope))

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def traced(*args: Any, **kwargs: Any) -> Any:
            trace = active_trace()
            return trace.add_op(traced, scope, seeded, args, kwargs) if trace else plain(*args, **kwargs)

        return traced

    return decorate


@dataclass(frozen=True)
class LossSpec:
    """What `@cf.loss` declares of a loss."""

    scope: Scope
    per: Unit


@overload
def loss(function: F, /) -> F: ...
@overload
def loss(*, scope: Literal["row", "group"] = "row", per: Unit = "token") -> Callable[[F], F]: ...
def loss(function: Any = None, /, *, scope: Scope = "row", per: Unit = "token") -> Any:
    """Marks a function as an objective for `train`, which averages its values over the whole update.

    Its first argument is the model's output, and it returns one value `per` token, row or group.
    Scope "group" keeps a prompt's rows, such as a preference pair, in one micro-batch.

        @cf.loss
        def reinforce(logprobs, advantages):
            return -advantages * logprobs
    """
    check_choice("scope", scope, ("row", "group"))
    check_choice("per", per, get_args(Unit))

    def decorate(plain: Any) -> Any:
        plain.loss_spec = LossSpec("group" if per == "group" else scope, per)
        return plain

    return decorate(function) if function else decorate
