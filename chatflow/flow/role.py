"""`Role`, a kind of model, and `method`, which offers one of its methods to flows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args, overload

from chatflow.config.schema import Config, ModelConfig
from chatflow.flow.call import current_call
from chatflow.flow.declare import check_choice
from chatflow.flow.graph import Scope
from chatflow.flow.trace import MethodSpec

F = TypeVar("F", bound=Callable[..., Any])


@overload
def method(function: F, /) -> F: ...
@overload
def method(*, writes: bool = False, scope: Scope = "row") -> Callable[[F], F]: ...
def method(function: Any = None, /, *, writes: bool = False, scope: Scope = "row") -> Any:
    """Lets flows call a role's method. It gets its rank's rows as columns, and returns a value for each.

    A method that `writes` the role's weights or other state runs after every earlier call of that
    model and before every later one, across steps too. `scope` names the rows that must stay together.
    """
    check_choice("scope", scope, get_args(Scope))

    def decorate(plain: Any) -> Any:
        plain.method_spec = MethodSpec(scope, writes)
        return plain

    return decorate(function) if function else decorate


@dataclass(frozen=True)
class RankContext:
    """Where one rank of a model sits in a run."""

    name: str
    run: Config
    mesh: Any  # a distributed.Mesh, which this layer cannot import
    network: Any = None  # what a built-in role runs in place of the network and engine that it would load


class Role:
    """A kind of model. Each rank has one instance, which lives as long as the run.

    class Baseline(cf.Role):
        def setup(self):
            self.mean = 0.0

        @cf.method(writes=True, scope="batch")
        def centre(self, score):
            self.mean += 0.1 * (score.mean().item() - self.mean)
            return score - self.mean

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]
    """

    _carried: ClassVar[tuple[str, ...]] = ()  # attributes that a copy of the model gets with its weights

    def __init__(self, context: RankContext) -> None:
        self.name = context.name
        self.config: ModelConfig = context.run.models[context.name]
        self.run_config = context.run
        self.mesh = context.mesh

    def setup(self) -> None:
        """Loads what the role needs, once, on its worker."""

    def state_dict(self) -> Mapping[str, Any] | Iterable[tuple[str, Any]]:
        """What a checkpoint holds: tensors and JSON values. Every rank is asked, and rank 0's is stored."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores `state_dict`'s result, on every rank."""

    def export(self, folder: Path | None) -> None:
        """Writes the finished model. Every rank is asked, and only rank 0 gets a folder."""

    @property
    def step(self) -> int:
        """The step of the running call, from 1."""
        return current_call().step

    def progress(self) -> None:
        """Says that a call which waits for long, on a server say, is not hung."""
        current_call().progress()

    @classmethod
    def _plan(cls, spec: MethodSpec, name: str, arguments: Mapping[str, Any], config: ModelConfig) -> MethodSpec:
        """Checks one traced call's arguments, and fits the method's spec to them. Raises ValueError."""
        return spec
