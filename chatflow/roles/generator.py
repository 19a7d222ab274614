"""Turns a batch of prompts into rollouts for a sampling engine, and finished rollouts into a batch of sequences."""

import math
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chatflow.agents.episode import Agent, AgentEpisode
from chatflow.agents.host import AgentHost
from chatflow.config.schema import Config
from chatflow.data.batch import Batch, from_records, ids_of, records_of
from chatflow.data.branches import without_branches
from chatflow.data.image_tokens import placed_images, without_placed_images
from chatflow.data.names import aside, is_sequence
from chatflow.data.routing import without_routing
from chatflow.envs.branches import BranchedResult
from chatflow.envs.bridge import PlayedEpisode
from chatflow.envs.episode import Episode, EpisodeResult
from chatflow.envs.host import EnvHost
from chatflow.envs.instance import EnvSource
from chatflow.flow.call import current_call, log, show_progress
from chatflow.parallel.mesh import Axis
from chatflow.records.header import RowId
from chatflow.roles.branches import branched_record
from chatflow.roles.call_sampling import check_call_settings
from chatflow.roles.episodes import episode_fields, warn_of_failures
from chatflow.roles.prompts import PromptEncoder
from chatflow.roles.routing import routed_records
from chatflow.roles.sequences import sample_ids, sequence_record
from chatflow.roles.trainer import Counters
from chatflow.rollout.engine import Rollout, SamplingEngine
from chatflow.rollout.queue import RolloutQueue
from chatflow.rollout.request import SampleRequest, SamplingParams
from chatflow.rollout.stop_strings import StopStrings, TokenBytes
from chatflow.tokenization.tokenizer import Tokenizer

_STOP_SETS_KEPT = 1024


@dataclass(frozen=True)
class _Queued:
    """The rollouts of one call of `generate`. Each of the prompts' rows, in `sources`, has `n` consecutive ones."""

    ids: tuple[RowId, ...]
    sources: list[dict[str, Any]]
    n: int
    rollouts: list[Rollout]
    encoder: PromptEncoder


class Generator:
    """The part of a policy that samples.

    `generate` samples a batch to its end. For partial rollouts, `begin` queues a batch under a key, `advance` samples
    all queued batches for a time slice, and `collect` returns a batch once `unfinished` counts no rows for it.
    """

    def __init__(
        self,
        name: str,
        run: Config,
        tokenizer: Callable[[], Tokenizer],
        engine: SamplingEngine,
        replica: Axis,
        counters: Counters,
        replicas: int = 1,
    ) -> None:
        """`tokenizer` is called only once there is something to sample.

        `replica` is the CPU group of the ranks that sample together. The model has so many data-parallel `replicas`,
        which divide `episodes.max_live` among them.
        """
        self.run_config, self.engine = run, engine
        self._name, self._get_tokenizer, self._replica, self._counters = name, tokenizer, replica, counters
        self._partial: RolloutQueue | None = None
        self._begun: dict[Hashable, _Queued] = {}
        self._stop_strings: dict[tuple[str, ...], StopStrings] = {}
        self._max_live = run.episodes.max_live and max(run.episodes.max_live // replicas, 1)

    def generate(self, *args: Any, **kwargs: Any) -> Batch:
        """Takes the arguments of `Policy.generate`."""
        if self._has_episodes:
            self._env_host.pause()
        with closing(self._new_queue()) as queue:
            queued = self._enqueue(queue, None, *args, **kwargs)
            queue.advance(math.inf, self._counters.version)
            return self._sequences(queued, queue.remove(None))

    def begin(self, key: Hashable, /, *args: Any, **kwargs: Any) -> None:
        self._partial = self._partial or self._new_queue()
        self._begun[key] = self._enqueue(self._partial, key, *args, **kwargs)

    def advance(self, seconds: float) -> None:
        if seconds > 0:
            if self._has_episodes:
                self._env_host.resume()
            self._partial = self._partial or self._new_queue()
            self._partial.advance(seconds, self._counters.version)

    def unfinished(self) -> dict[Hashable, int]:
        return self._partial.unfinished() if self._partial else {}

    def collect(self, key: Hashable) -> Batch:
        assert self._partial and self.unfinished()[key] == 0
        return self._sequences(self._begun.pop(key), self._partial.remove(key))

    def abandon(self) -> None:
        if self._partial:
            self._partial.close()
        self._partial, self._begun = None, {}

    def close(self) -> None:
        """At the run's end, ends the episodes that are left and waits for their environments to close."""
        if self._has_episodes:
            self._env_host.close()
        if "_agent_host" in vars(self):
            self._agent_host.close()

    def reset_cache(self) -> None:
        """Drops the KV cache of partial rollouts, so that it is computed again with the newest weights."""
        if self._partial:
            self._partial.engine.reset_cache()

    def sampling_params(
        self,
        temperature: float | None,
        *,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> SamplingParams:
        """One call's settings. Each that is None is the run's."""
        # The tracer has not seen what a subclass of the policy passes on.
        check_call_settings({"max_new_tokens": max_new_tokens, "stop": stop, "top_p": top_p, "top_k": top_k})
        sampling = self.run_config.sampling
        return SamplingParams(
            sampling.max_new_tokens if max_new_tokens is None else int(max_new_tokens),
            sampling.temperature if temperature is None else temperature,
            sampling.top_k if top_k is None else int(top_k) or None,
            sampling.top_p if top_p is None else float(top_p),
            tuple(self._tokenizer.stop_ids if sampling.stop_ids is None else sampling.stop_ids),
            logprob_temperature=sampling.temperature,
            stop=self._stop(sampling.stop if stop is None else stop),
        )

    def _stop(self, given: str | Sequence[str]) -> StopStrings | None:
        """Equal strings give one object, so that calls with equal settings draw their tokens together."""
        strings = (given,) if isinstance(given, str) else tuple(given)
        if strings and strings not in self._stop_strings:
            if len(self._stop_strings) >= _STOP_SETS_KEPT:  # agents may ask for any
                self._stop_strings.clear()
            self._stop_strings[strings] = StopStrings(strings, self._token_bytes)
        return self._stop_strings.get(strings)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._get_tokenizer()

    @cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self._tokenizer)

    def _new_queue(self) -> RolloutQueue:
        return RolloutQueue(self.engine.for_queue(), self._replica, show_progress, self._max_live, self._stop)

    @cached_property
    def _env_host(self) -> EnvHost:
        return EnvHost(self.run_config, self._tokenizer)

    @property
    def _has_episodes(self) -> bool:
        return "_env_host" in vars(self)

    @cached_property
    def _agent_host(self) -> AgentHost:
        return AgentHost(self.run_config, self._tokenizer)

    def _enqueue(
        self,
        queue: RolloutQueue,
        key: Hashable,
        /,
        batch: Batch,
        n: int = 1,
        *,
        prompt: Any = None,
        temperature: float | None = None,
        env: EnvSource | None = None,
        agent: Agent | None = None,
        **settings: Any,
    ) -> _Queued:
        call, run = current_call(), self.run_config
        temperature = run.eval.temperature if call.is_evaluated and temperature is None else temperature
        params = self.sampling_params(temperature, **settings)
        rows = [without_placed_images(without_routing(row)) for row in records_of(batch)]
        encoder = PromptEncoder(self._name, run.data, self._tokenizer, self.engine.context, params.max_new_tokens)
        sources, built = rows, prompt is not None
        if built:
            prompts = encoder.with_image_refs(prompt if "prompt" in call.columns else [prompt] * len(rows))
            sources = [row | {"prompt": each} for row, each in zip(rows, prompts, strict=True)]
        rollouts: list[Rollout] = []
        episodes, caller = dict[Rollout, PlayedEpisode](), zlib.crc32(call.name.encode())
        for row, source, row_id in zip(rows, sources, ids_of(batch), strict=True):
            ids = encoder.encode(row, source["prompt"], built)
            tokens, images = np.array(ids, dtype=np.int64), placed_images(ids) if self._tokenizer.image_layout else ()
            seed = (run.seed, call.step, caller, source["_epoch"], source["prompt_index"], *row_id[1:])
            for index in range(n):
                rollouts.append(rollout := Rollout(SampleRequest(tokens, (*seed, index), images), params, queue.engine))
                if agent is not None:
                    episodes[rollout] = AgentEpisode(self._agent_host, agent, _episode_row(source, index), call)
                elif env is not None:
                    given, env_seed = _episode_row(source, index), zlib.crc32(repr(seed).encode())
                    episodes[rollout] = Episode(self._env_host, env, given, env_seed, call, row if built else None)
        queue.add(key, rollouts, episodes)
        return _Queued(ids_of(batch), sources, n, rollouts, encoder)

    def _sequences(self, queued: _Queued, results: Mapping[Rollout, EpisodeResult]) -> Batch:
        records = [
            self._record(queued.sources[at // queued.n], at % queued.n, rollout, results.get(rollout))
            for at, rollout in enumerate(queued.rollouts)
        ]
        if self.run_config.models[self._name].routing_replay:
            records = routed_records(records, queued.rollouts, results, self._replica)
        warn_of_failures(records)
        queued.encoder.report_truncation(warns=self._replica.index == 0)
        if results:
            by_agents = any(isinstance(result, BranchedResult) for result in results.values())
            (self._agent_host if by_agents else self._env_host).abandoned.report()
        return from_records(sample_ids(queued.ids, queued.n), records)

    def _record(
        self, source: Mapping[str, Any], index: int, row: Rollout, result: EpisodeResult | None
    ) -> dict[Any, Any]:
        fields = {
            "sample_index": index,
            "logprobs": np.array(row.logprobs, np.float32),
            "finish_reason": "stop" if row.stopped else "length",
            "policy_version": min(row.versions, default=self._counters.version),
            "token_versions": np.array(row.versions, np.int64),
            "sampled_by": self._name,
        }
        if isinstance(result, BranchedResult):
            record = branched_record(source, row, result, self._tokenizer, **fields)
        else:
            mask = np.array([False] * len(row.prompt) + row.sampled)
            record = sequence_record(source, row.whole(), mask, self._tokenizer, row.images, **fields)
        record |= episode_fields(result) if result else {}
        log("entropy", -record["logprobs"])
        log("completion_length", len(record["logprobs"]))
        log("cut_off", record["finish_reason"] == "length")
        return record


def _episode_row(source: Mapping[str, Any], sample_index: int) -> dict[str, Any]:
    """The row as an environment or an agent gets it. A data column named `sample_index` moves to another name."""
    moved = {} if is_sequence(source) else aside(source, ["sample_index"])
    row = {moved.get(name, name): value for name, value in without_branches(source).items() if name != "_epoch"}
    return row | {"sample_index": sample_index}
