"""The table of sampling engines, by the name that `calls.generate.engine` gives, with what each can do."""

from dataclasses import dataclass

from chatflow.config.degrees import DEGREES


@dataclass(frozen=True)
class EngineSpec:
    """A sampling engine's class and capabilities. Checks, placement and the planner read these, and never its name."""

    engine: str
    """Its subclass of `SamplingEngine`, as `MODULE:CLASS`. It is imported only where it is needed."""
    label: str
    """What messages and drawings call it."""
    holds_weights: bool = False
    """Whether it has a copy of the weights. It then runs on workers of its own, takes weight syncs, and sleeps
    while a colocated model runs. Otherwise it samples from the model that the policy has loaded."""
    matches_trainer: bool = False
    """Whether its float32 log-probs are the trainer's. If not, the built-in losses correct for the difference."""
    degrees: tuple[str, ...] = ("tp",)
    """The keys of `parallel` that it can sample with above 1."""


DEFAULT_ENGINE = "builtin"
ENGINES = {
    DEFAULT_ENGINE: EngineSpec(
        "chatflow.rollout.builtin.engine:BuiltinEngine",
        "the built-in engine",
        matches_trainer=True,
        degrees=DEGREES,
    ),
    "vllm": EngineSpec("chatflow.rollout.vllm.engine:VllmEngine", "vLLM", holds_weights=True),
}
