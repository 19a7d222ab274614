"""Checks arguments against a function's signature: a config's `params`, and the calls in a flow."""

import inspect
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from chatflow.config.document import dotted
from chatflow.flow.finite import not_finite, schema_has
from chatflow.flow.placeholder import FlowError
from chatflow.records.errors import Refused, suggest


def unknown_keywords(signature: Signature, given: Mapping[str, Any]) -> list[str]:
    if any(each.kind is Parameter.VAR_KEYWORD for each in signature.parameters.values()):
        return []
    return [name for name in given if name not in signature.parameters]


def bind_arguments(name: str, signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a traced call by name, defaults included."""
    for keyword in unknown_keywords(signature, kwargs):
        known = [each for each in signature.parameters if each != "self"]
        raise FlowError(f'{name} has no argument "{keyword}"; {suggest(keyword, known)}')
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise FlowError(f"{name}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def bind_method_arguments(
    name: str, role: type, method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument of a call of a role's method by name, defaults included.

    An override may rename arguments, or take them as `*args` and `**kwargs`. So they also get the names that the
    methods which it overrides give them.
    """
    own, *inherited = (inspect.signature(vars(each)[method]) for each in role.__mro__ if method in vars(each))
    arguments = bind_arguments(name, own, (None, *args), kwargs)
    for signature in inherited:
        with suppress(TypeError):  # the override takes other arguments altogether
            bound = signature.bind_partial(None, *args, **kwargs)
            bound.apply_defaults()
            arguments = bound.arguments | arguments
    return arguments


def check_params(flow: Callable[..., Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """The flow's keyword arguments with their defaults, each checked against its annotation."""
    parameters = list(inspect.signature(flow).parameters.values())
    if len(parameters) < 2 or parameters[1].kind not in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
        raise Refused("compute_flow: a flow is a function of (models, batch) and then keyword arguments")
    signature = Signature(parameters[2:])
    for name in unknown_keywords(signature, params):
        raise Refused(f"params.{name}: the flow has no such argument; {suggest(name, signature.parameters)}")
    try:
        hints = typing.get_type_hints(flow, include_extras=True)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        hints = {}
    arguments = dict(params)
    for name, parameter in signature.parameters.items():
        if name in params:
            arguments[name] = _validate(name, params[name], hints.get(name, Any), parameter)
        elif parameter.default is not Parameter.empty:
            arguments[name] = parameter.default
        elif parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
            raise Refused(f"params.{name}: the flow needs this argument; add it under params")
        if parameter.kind is Parameter.VAR_KEYWORD:
            for other in sorted(params.keys() - signature.parameters.keys()):
                _check_finite(other, params[other], _adapter(hints.get(name, Any)), parameter)
    return arguments


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))


def _validate(name: str, value: Any, annotation: Any, parameter: Parameter) -> Any:
    adapter = _adapter(annotation)
    try:
        checked = adapter.validate_python((value,))[0]
    except ValidationError as error:
        raise Refused(f"params.{name}: {error.errors()[0]['msg'].lower()}, not {value!r:.200}") from None
    _check_finite(name, checked, adapter, parameter)
    return checked


def _check_finite(name: str, value: Any, adapter: TypeAdapter[Any], parameter: Parameter) -> None:
    schema, annotation, default = adapter.core_schema, parameter.annotation, parameter.default
    # An annotation that could not be resolved is still its text.
    if schema_has(schema, "allow_inf_nan", True) or "allow_inf_nan=True" in str(annotation):
        return
    if isinstance(default, float) and value == default:
        return
    text_is_number = annotation in (Parameter.empty, Any) and not isinstance(default, str)
    for key, found in not_finite(value, schema_has(schema, "type", "any"), text_is_number):
        raise Refused(
            f"params.{dotted((name, *key))}: must be a finite number, not {found!r}; correct it. A flow of your own "
            "allows infinity by the annotation Annotated[float, Field(allow_inf_nan=True)], and text by str"
        )
