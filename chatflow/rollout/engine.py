"""The contract between a policy and what samples for it: rollouts, and the engine that adds their tokens."""

import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chatflow.config.engines import EngineSpec
from chatflow.config.schema import Config, ModelConfig
from chatflow.data.image_tokens import ImageToken, PlacedImage, placed_images, sharing_keys
from chatflow.envs.branches import BranchTurn
from chatflow.models.info import ModelInfo
from chatflow.models.vision.families import VisionSettings
from chatflow.parallel.direct import Receiver
from chatflow.parallel.mesh import Mesh
from chatflow.records.errors import Refused, RunFailed
from chatflow.rollout.request import Completion, SampleRequest, SamplingParams, random_stream, token_limit
from chatflow.rollout.routing import RoutingLog
from chatflow.rollout.stop_strings import StopMatcher, StopStrings

GoOn = Callable[[], bool] | None


class Rollout:
    """One row while it is sampled. Every rank of a replica has an equal copy."""

    def __init__(self, request: SampleRequest, params: SamplingParams, engine: "SamplingEngine") -> None:
        self.params, self.stream, self._model = params, random_stream(request.seed), engine.name
        self.seed, self.seeded_at = request.seed, 0
        """What `stream` began from, and how many tokens had been sampled by then."""
        self.stream_is_ahead = False
        """Whether `stream` may have been drawn from for a token that was never added, as in a step that failed."""
        self._set_prompt(request.prompt, request.images)
        self.tokens: list[int] = []
        """All that follows the prompt: sampled tokens, and an episode's observations."""
        self.sampled: list[bool] = []
        """For each of `tokens`."""
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        """Like `logprobs`, for each sampled token."""
        self.routing = RoutingLog()
        """Under `routing_replay`, the engine adds its choice of experts for each position that it has run."""
        self._reset_turn(token_limit(request, params, engine.context, engine.name))
        self.in_episode = False
        """Whether another turn may follow this one."""
        self.branches: list[Rollout] = []
        """The rollouts that sample for an agent's episode. Its own row then samples nothing."""
        self.forked_from: tuple[Rollout, int] | None = None
        """A rollout with the same prompt, and how many of its `tokens` this one began with."""

    def begin_branch_turn(self, turn: BranchTurn, stop: StopStrings | None, engine: "SamplingEngine") -> None:
        """Begins a turn of this row's agent, on one of its `branches` or on a new one. `stop` is the turn's."""
        if turn.rollout == len(self.branches):
            source, length = (self.branches[turn.fork[0]], turn.fork[1]) if turn.fork else (self, 0)
            request = SampleRequest(source.prompt, self.seed, source.prompt_images)
            self.branches.append(Rollout(request, self.params, engine))
            self.branches[-1].in_episode = True
            if turn.fork:
                self.branches[-1]._copy_beginning(source, length - len(source.prompt))
        row = self.branches[turn.rollout]
        row.params = replace(self.params, stop=stop)
        row._reseed((*self.seed, turn.seed))
        row.begin_turn(turn.tokens, turn.max_tokens)

    def end_episode(self) -> None:
        """Ends the row's episode, and any turn that its agent did not wait for."""
        for row in (self, *self.branches):
            row.remaining_tokens, row.in_episode = 0, False

    def _copy_beginning(self, source: "Rollout", count: int) -> None:
        self.forked_from = source, count
        self.tokens, self.sampled = source.tokens[:count], source.sampled[:count]
        if source.images:
            self._place_images()
        self.routing.add(source.routing.first(len(self.prompt) + count))
        drawn = sum(self.sampled)
        self.logprobs, self.versions = source.logprobs[:drawn], source.versions[:drawn]

    def _reseed(self, seed: tuple[int, ...]) -> None:
        self.seed, self.seeded_at, self.stream_is_ahead = seed, len(self.logprobs), False
        self.stream = random_stream(seed)
        vars(self).pop("counter_key", None)

    def begin_turn(self, tokens: list[int], remaining_tokens: int) -> None:
        """Takes an episode's prompt, or after a turn, an observation."""
        if self.tokens:
            self.tokens += tokens
            self.sampled += [False] * len(tokens)
            if ImageToken in map(type, tokens):
                self._place_images()
        else:
            self._set_prompt(tokens)
        self._reset_turn(remaining_tokens)

    def _reset_turn(self, remaining_tokens: int) -> None:
        self.remaining_tokens = remaining_tokens
        """How many more tokens it may sample in this turn."""
        self.turn_length = 0
        """How many it has sampled in this turn."""
        self.stopped = False
        """Whether a stop token or a stop string ended this turn."""
        self.stop_matcher = StopMatcher(self.params.stop) if self.params.stop else None
        """It sees only this turn's sampled tokens, so nothing matches in the prompt or in an observation."""

    def _set_prompt(self, prompt: Sequence[int] | NDArray[np.int64], images: tuple[PlacedImage, ...] = ()) -> None:
        self.prompt = np.asarray(prompt, np.int64)
        self.prompt_images = images if isinstance(prompt, np.ndarray) else placed_images(prompt)
        self.images = self.prompt_images
        """All images of the `whole` row: the prompt's, and then the observations'."""
        self.prompt_key = sharing_keys(self.prompt, self.prompt_images).tobytes()
        """Equal for rows whose prompts have equal tokens and equal images."""

    def _place_images(self) -> None:
        self.images = self.prompt_images + placed_images(self.tokens, len(self.prompt))

    def add(self, token: int, logprob: float) -> None:
        """Takes a sampled token. Call it only while `remaining_tokens` is above 0, which a stop makes 0."""
        if not math.isfinite(logprob):
            raise RunFailed(
                f"{self._model} sampled from logits that are not finite; if training diverged, lower the learning rate"
            )
        self.tokens.append(token)
        self.sampled.append(True)
        self.logprobs.append(logprob)
        self.turn_length += 1
        self.stopped = token in self.params.stop_ids or bool(self.stop_matcher and self.stop_matcher.add(token))
        self.remaining_tokens = 0 if self.stopped else self.remaining_tokens - 1

    def whole(self) -> NDArray[np.int64]:
        """The prompt, followed by `tokens`."""
        return np.concatenate([self.prompt, np.array(self.tokens, np.int64)])

    @cached_property
    def counter_key(self) -> int:
        """The row's seed as a signed 64-bit key, for a counter-based generator. It takes nothing from `stream`."""
        return int(self.stream.bit_generator.seed_seq.generate_state(1, np.uint64).view(np.int64)[0])

    @property
    def max_new_tokens(self) -> int:
        return self.params.max_new_tokens

    @property
    def finished(self) -> bool:
        return not self.remaining_tokens and not self.in_episode


class SampledModel(Protocol):
    """The policy's loaded model, for an engine that holds no weights of its own."""

    @property
    def network(self) -> Any:
        """A `LanguageModel`, whose `model` is the transformers model. With tp, that is this rank's shard."""

    def gathered(self) -> AbstractContextManager[None]:
        """The network can be called only inside this. All of a model's ranks enter it together."""


@dataclass(frozen=True)
class EngineSetup:
    """What an engine starts from."""

    run: Config
    name: str
    """The policy's, under `models`."""
    mesh: Mesh
    model: SampledModel | None
    """None for an engine that `holds_weights`, and reads the first ones from `config.path` at `config.revision`."""
    max_new_tokens: int | None = None
    """The greatest limit that a call of this policy has, where that is known. It may be above the run's."""
    vision: VisionSettings | None = None
    """How the model runs with vision, if it can read images. Its rows may then have some."""

    @property
    def config(self) -> ModelConfig:
        return self.run.models[self.name]


@dataclass(frozen=True)
class EngineUse:
    """What a job would ask of a policy's engine, as far as the checks know before any worker starts."""

    name: str
    """The policy's, under `models`."""
    config: ModelConfig
    model_info: ModelInfo
    is_synced: bool
    """Whether the engine will be sent new weights."""
    most_images: int
    """The most images in one of the data's prompts that it samples from. An episode may bring more."""
    on_cpu: bool
    """False also where the kind of device is not known yet."""


class SamplingEngine:
    """What samples tokens for a policy. `config/engines.py` lists each engine, with its capabilities.

    An engine must provide `decode`, and `load_weights` if it holds weights. It may leave the rest:

        class Constant(SamplingEngine):
            def decode(self, rows, go_on):
                for row in rows:
                    if row.remaining_tokens:
                        row.add(7, 0.0)
    """

    name = "the model"
    """What errors call the model."""
    context: int | None = None
    """The most tokens in a row."""

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any], key: str) -> None:
        """Refuses `engine_args` that cannot work, on the driver. `key` is where they stand in the config."""
        if arguments:
            raise Refused(f"{key}: this engine takes none; set an engine that does, or remove them")

    @classmethod
    def check_use(cls, use: EngineUse) -> None:
        """Refuses a model or a setting that it cannot sample with, on the driver."""

    @classmethod
    def cache_tokens(cls, run: Config, model: ModelConfig, budget: int, max_new_tokens: int) -> int | None:
        """The tokens that its KV cache can hold under `kv_cache_tokens`, or None if `engine_args` decide.

        `max_new_tokens` is the greatest limit that a call of this model has.
        """
        return budget

    @classmethod
    def start(cls, setup: EngineSetup) -> Self:
        """Makes one rank's engine, as its worker starts.

        One without weights of its own also starts on the ranks that train, even if a rollout replica samples.
        """
        return cls()

    def for_queue(self) -> "SamplingEngine":
        """The engine for one queue of rows. One that caches rows between calls of `decode` gives a new one."""
        return self

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replaces its own weights by whole tensors, each of which is valid only until the next is read."""
        raise NotImplementedError

    def direct_receiver(self) -> Receiver | None:
        """A sync's end in the engine's own process, if it has one. `load_weights` then gets only the rest."""
        return None

    def release_weights(self) -> None:
        """Says that `load_weights` comes before any more sampling, so that `sleep` need not keep the weights."""

    def set_budgets(self, cache_tokens: int, prefill_tokens: int) -> None:
        """Takes lower budgets, if it can. One that cannot gets them when its worker is replaced."""

    def sleep(self) -> None:
        """Frees the device's memory for a colocated model."""

    def wake(self) -> None:
        """Undoes `sleep`."""

    def check_alive(self) -> None:
        """Raises if a process of the engine's has ended since its last call. It does not wait for that process."""

    def decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        """Calls `add` on rows with `remaining_tokens`, the first ones first, and is called again for the rest.

        `rows` are all that are unfinished: what is cached for any other can go. It returns when it likes, and
        soon after `go_on()` is false. Only a replica's first rank may ask that, and all its ranks must add the
        same tokens. Without `go_on`, nothing waits for it to return.
        """
        raise NotImplementedError

    def running(self) -> AbstractContextManager[None]:
        """Surrounds calls of `decode`. All of a model's ranks enter it together, with or without rows."""
        return nullcontext()

    def reset_cache(self) -> None:
        """Drops all that was computed from the weights."""

    def close_queue(self) -> None:
        """Ends the queue that `for_queue` gave this engine for. The weights may change before another begins."""
        self.reset_cache()

    def sample(self, requests: Sequence[SampleRequest], params: SamplingParams) -> list[Completion]:
        """A completion for each request, in order."""
        rows = [Rollout(request, params, self) for request in requests]
        left = longest_first(rows)
        try:
            with self.running():
                while left := [row for row in left if row.remaining_tokens]:
                    self.decode(left, None)
        finally:
            self.reset_cache()
        return [
            Completion(
                np.array(row.tokens, np.int64), np.array(row.logprobs, np.float32), "stop" if row.stopped else "length"
            )
            for row in rows
        ]


def engine_class(spec: EngineSpec) -> type[SamplingEngine]:
    found: type[SamplingEngine] = pkgutil.resolve_name(spec.engine)
    return found


def longest_first(rows: Iterable[Rollout]) -> list[Rollout]:
    """Each prompt's rows together, and prompts of like length too, which leaves the least padding in a batch."""
    by_prompt: dict[bytes, list[Rollout]] = {}
    for row in rows:
        by_prompt.setdefault(row.prompt_key, []).append(row)
    groups = sorted(by_prompt.values(), key=lambda group: -len(group[0].prompt))
    return [row for group in groups for row in group]
