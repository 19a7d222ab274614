"""The sampling settings that one call of `generate` may give, in place of the run's."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from chatflow.config.schema import Config
from chatflow.flow.graph import MethodKind, Node
from chatflow.flow.leaves import find_leaves
from chatflow.flow.placeholder import Placeholder


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= 1


def _is_stop(value: Any) -> bool:
    strings = value if isinstance(value, list | tuple) else [value]
    # No tokenizer can write a lone surrogate.
    return all(isinstance(each, str) and each and each.encode(errors="replace").decode() == each for each in strings)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_new_tokens": (lambda value: _is_whole(value, 1), "a whole number from 1"),
    "stop": (_is_stop, "a string that is not empty, a list of such strings, or [] for no stop strings"),
    "top_p": (_is_share, "a number above 0 and at most 1, where 1 keeps every token"),
    "top_k": (lambda value: _is_whole(value, 0), "a whole number from 1, or 0 to keep every token"),
}


def check_call_settings(arguments: Mapping[str, Any]) -> None:
    """Raises ValueError if one of the settings among a call's arguments is invalid. None stands for the run's."""
    temperature = arguments.get("temperature")  # this one may also be an op's result
    if isinstance(temperature, str) or (isinstance(temperature, Real) and not float(temperature) >= 0):
        raise ValueError(f"temperature must be a number above 0, or 0 for greedy decoding, not {temperature!r:.80}")
    for name, (is_valid, expected) in _RULES.items():
        if (value := arguments.get(name)) is None:
            continue
        if find_leaves(value, Placeholder):
            raise ValueError(
                f"{name} must be known before the run, and {value!r:.80} is known only in a step; "
                "give a constant, or one of the flow's params"
            )
        if not is_valid(value):
            raise ValueError(f"{name} must be {expected}, not {value!r:.80}")


def plays_episodes(sampler: Node) -> bool:
    """Whether a call of `generate` has an environment or an agent."""
    return any(sampler.kwargs.get(name) is not None for name in ("env", "agent"))


def own_token_limit(sampler: Node) -> int | None:
    """The `max_new_tokens` that a call of `generate` gives, if it gives one."""
    value = sampler.kwargs.get("max_new_tokens") if sampler.method_kind is MethodKind.GENERATE else None
    return int(value) if value is not None and _is_whole(value, 1) else None  # a user's role may take anything


def call_token_limit(config: Config, sampler: Node) -> int:
    """The most tokens that a call of `generate` samples for one completion, or for one turn of an episode."""
    return own_token_limit(sampler) or config.sampling.max_new_tokens


def model_token_limit(config: Config, nodes: Iterable[Node], model: str) -> int:
    """The longest completion that a model's engine needs room for: the run's limit, or a greater one of a call."""
    own = [own_token_limit(node) or 0 for node in nodes if node.model == model]
    return max([config.sampling.max_new_tokens, *own])
