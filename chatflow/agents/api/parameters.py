"""What the endpoint does with each of a request's top-level parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from chatflow.agents.api import limits
from chatflow.agents.api.fields import Fields, shown

SAMPLING: dict[str, type] = {"temperature": float, "top_p": float, "top_k": int, "seed": int}
"""The run decides these, in every API."""

ONLY_TEXT = "the endpoint takes only text and images, and gives only text"
UNCHANGED = "the policy is sampled as it is trained, with nothing that changes its distribution"
UNCONSTRAINED = "sampling is not constrained to a format, so ask for the format in the prompt"
UNFORCED = "the policy cannot be made to call a tool, so let it choose and ask for the call in the prompt"
NO_LOGPROBS = "log-probs are not returned, but the run's samples file has them"
NOT_HOSTED = "the endpoint hosts no tools or services, so give the agent a function tool that it runs itself"
NOT_SHORTENED = "the endpoint does not shorten a history, so the agent must do that"


class Unsupported(NamedTuple):
    """A parameter that cannot be honoured, with the values that ask for nothing and so pass."""

    reason: str
    neutral: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Parameters:
    """All the parameters that an API knows. Any other is refused, since ignoring it could change the task."""

    read: tuple[str, ...]
    """Those that the API's own code checks and honours."""
    ignored: Mapping[str, type]
    """Those about billing, caching and records, which do not bear on the answer."""
    effort: Mapping[str, type]
    """Hints on how long to reason or write, which the policy has no way to take."""
    unsupported: Mapping[str, Unsupported]

    def check(self, body: Fields) -> set[str]:
        """Refuses what cannot be honoured, and returns warnings about what the run overrides."""
        warnings = set()
        for name, value in body.values.items():
            if value is None or name in self.read:
                continue
            if name in SAMPLING:
                body.get(name, SAMPLING[name])
                warnings.add(
                    "An agent's request sets temperature, top_p, top_k or seed. The run's own settings are used "
                    "instead, because training needs the distribution that was sampled from."
                )
            elif name in self.effort:
                body.get(name, self.effort[name])
                warnings.add(
                    "An agent's request sets how much to reason or write, which has no effect. To switch "
                    "reasoning on or off, set the template's variable in data.chat_template_kwargs."
                )
            elif name in self.ignored:
                body.get(name, self.ignored[name])
            elif name not in self.unsupported:
                body.fail(shown(name)[1:-1], "is not a parameter that the endpoint knows.", "unknown_parameter")
            elif value not in self.unsupported[name].neutral:
                body.refuse(name, self.unsupported[name].reason)
        return warnings


def stop_strings(body: Fields, name: str) -> tuple[str, ...]:
    value = body.values.get(name)
    strings = [value] if isinstance(value, str) else body.get(name, list) or []
    if len(strings) > limits.MAX_STOP_STRINGS:
        body.fail(name, f"has {len(strings):,} strings, and the limit is {limits.MAX_STOP_STRINGS}.")
    if not all(isinstance(string, str) and len(string) <= limits.MAX_STOP_LENGTH for string in strings):
        body.fail(name, f"must hold strings of at most {limits.MAX_STOP_LENGTH:,} characters.")
    return tuple(filter(None, strings))


def openai_may_call_tools(body: Fields) -> bool:
    """Reads `tool_choice` in either of OpenAI's APIs, and refuses one that forces a call."""
    if (choice := body.values.get("tool_choice")) not in (None, "auto", "none"):
        body.refuse("tool_choice", UNFORCED)
    return choice != "none"
