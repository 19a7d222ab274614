"""Calls a flow once, with placeholders and model proxies, and records the graph."""

import inspect
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from chatflow.config.schema import ModelConfig
from chatflow.config.source import user_traceback
from chatflow.flow.graph import BATCH, Graph, MethodKind, Node, Ref, Scope, When
from chatflow.flow.leaves import replace_leaves
from chatflow.flow.parameters import bind_arguments, bind_method_arguments, check_params
from chatflow.flow.placeholder import FlowError, Placeholder, users_line
from chatflow.records.errors import Refused, suggest

if TYPE_CHECKING:
    from chatflow.flow.role import Role

MAX_NODES = 2_000  # finding a graph's edges takes time that grows with the square of their number


@dataclass(frozen=True)
class MethodSpec:
    """What `@cf.method` declares of a role's method."""

    scope: Scope
    writes: bool
    kind: MethodKind | None = None
    mini_batches: int = 1


class Trace:
    """The nodes that a flow has made so far, and the `cf.after` and `cf.when` blocks that it is in."""

    def __init__(self) -> None:
        self.nodes = {BATCH: Node(BATCH, "source")}
        self.after: tuple[str, ...] = ()
        self.gate: tuple[str, ...] = ()  # the keep_groups that every later node waits for
        self.when = When()
        self.repeats = Counter([BATCH])

    def add_op(
        self, function: Callable[..., Any], scope: Scope, seeded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Placeholder:
        name = getattr(function, "__name__", "op")
        bind_arguments(name, inspect.signature(function), args, kwargs)
        node = Node(name, "op", function=function, args=args, kwargs=kwargs, scope=scope, seeded=seeded)
        return Placeholder(self.add(node), outputs=_declared_outputs(function))

    def add(self, node: Node, after: tuple[str, ...] = ()) -> Ref:
        if len(self.nodes) > MAX_NODES:
            raise FlowError(f"a flow may have {MAX_NODES:,} calls and ops; shorten this loop, or move it into an op")
        self.repeats[node.name] += 1
        count = self.repeats[node.name]
        args, kwargs = replace_leaves((node.args, dict(node.kwargs)), Placeholder, lambda each: each._ref)
        node = replace(
            node,
            name=node.name if count == 1 else f"{node.name}#{count}",
            owner=node.model or node.name,
            repeat=count,
            args=replace_leaves(args, ModelProxy, _refuse_model),
            kwargs=replace_leaves(kwargs, ModelProxy, _refuse_model),
            after=(*self.gate, *self.after, *after),
            when=self.when,
            where="{}:{}".format(*users_line()),
        )
        for name in node.inputs:
            if not node.when.within(self.nodes[name].when):
                raise FlowError(
                    f"{node.name} uses the result of {name}, which does not run in all of its steps. "
                    "Move it into the same `with cf.when(...)` block."
                )
        self.nodes[node.name] = node
        return Ref(node.name)


def _refuse_model(proxy: "ModelProxy") -> None:
    raise FlowError(f"models.{proxy._name} cannot be an argument; call its method in the flow and pass the result")


def _declared_outputs(function: Callable[..., Any]) -> int | None:
    returns = inspect.signature(function).return_annotation
    members = typing.get_args(returns)
    return len(members) if typing.get_origin(returns) is tuple and ... not in members else None


class ModelProxy:
    """What a flow gets as `models.NAME`. Calling one of its methods adds a node, and gives a placeholder."""

    def __init__(self, trace: Trace, name: str, role: "type[Role]", config: ModelConfig) -> None:
        self._trace, self._name, self._role, self._config = trace, name, role, config

    def __getattr__(self, method: str) -> Callable[..., Placeholder]:
        if method.startswith("__"):
            raise AttributeError(method)
        offered = [name for name in dir(self._role) if hasattr(getattr(self._role, name), "method_spec")]
        if method not in offered:
            raise FlowError(f'models.{self._name} has no method "{method}"; {suggest(method, offered)}')
        function, name = getattr(self._role, method), f"{self._name}.{method}"

        def call(*args: Any, **kwargs: Any) -> Placeholder:
            arguments = bind_method_arguments(name, self._role, method, args, kwargs)
            try:
                spec = self._role.plan_call(function.method_spec, arguments, self._config)
            except ValueError as error:
                raise FlowError(f"{name}: {error}") from None
            node = Node(
                name, "call", self._name, method, None, args, kwargs, spec.scope, spec.writes, spec.mini_batches
            )
            return Placeholder(
                self._trace.add(replace(node, method_kind=spec.kind)), outputs=_declared_outputs(function)
            )

        return call


class Models:
    """The first argument of a flow: `models.actor`, or `models["actor"]`, and `"ref" in models`."""

    def __init__(self, proxies: Mapping[str, ModelProxy]) -> None:
        self._proxies = proxies

    def __getitem__(self, name: str) -> ModelProxy:
        if name not in self._proxies:
            raise FlowError(f'the config has no model "{name}": add models.{name}, or {suggest(name, self._proxies)}')
        return self._proxies[name]

    def __getattr__(self, name: str) -> ModelProxy:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._proxies)


_active: ContextVar[Trace | None] = ContextVar("chatflow_trace", default=None)


def active_trace() -> Trace | None:
    return _active.get()


def trace_flow(
    flow: Callable[..., Any],
    roles: Mapping[str, tuple["type[Role]", ModelConfig]],
    params: Mapping[str, Any],
    columns: Iterable[str] | None = None,
) -> Graph:
    """The graph of `flow`. `columns` are the fields of its batch, where they are known."""
    arguments = check_params(flow, params)
    trace = Trace()
    models = Models({name: ModelProxy(trace, name, *role) for name, role in roles.items()})
    batch = Placeholder(Ref(BATCH), None if columns is None else frozenset(columns))
    token = _active.set(trace)
    try:
        result = flow(models, batch, **arguments)
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"compute_flow: tracing the flow failed:\n{user_traceback(error)}") from error
    finally:
        _active.reset(token)
    if len(trace.nodes) == 1:
        raise Refused("compute_flow: the flow calls no model and no op, so there is nothing to run")
    return Graph(list(trace.nodes.values()), _name_returned(result))


def _name_returned(result: Any) -> dict[str, Ref]:
    if result is None:
        return {}
    if isinstance(result, Placeholder):
        result = [result]
    values = list(result.values()) if isinstance(result, dict) else result
    if not isinstance(values, list | tuple) or not all(isinstance(each, Placeholder) for each in values):
        raise Refused("compute_flow: a flow returns nothing, or results of its calls and ops, best in a dict by name")
    names = list(result) if isinstance(result, dict) else [repr(each).strip("`") for each in values]
    return {str(name): each._ref for name, each in zip(names, values, strict=True)}
