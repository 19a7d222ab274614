"""Turns a batch of prompts into rollouts for a sampling engine, and finished rollouts into a batch of sequences."""

import logging
import math
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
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
from chatflow.envs.context import EpisodeContext
from chatflow.envs.episode import Episode, EpisodeResult
from chatflow.envs.instance import EnvSource
from chatflow.flow.call import current_call, log, show_progress
from chatflow.flow.leaves import replace_leaves
from chatflow.parallel.mesh import Axis
from chatflow.records.errors import Refused
from chatflow.records.header import RowId
from chatflow.roles.branches import branched_record
from chatflow.roles.call_sampling import check_call_settings
from chatflow.roles.episodes import episode_fields, warn_of_failures
from chatflow.roles.routing import routed_records
from chatflow.roles.sequences import sample_ids, sequence_record
from chatflow.roles.trainer import Counters
from chatflow.rollout.engine import Rollout, SamplingEngine
from chatflow.rollout.queue import RolloutQueue
from chatflow.rollout.request import SampleRequest, SamplingParams
from chatflow.rollout.stop_strings import StopStrings, TokenBytes
from chatflow.tokenization.tokenizer import FarTooLong, Prompt, Tokenizer

_STOP_SETS_KEPT = 1024


@dataclass(frozen=True)
class _Queued:
    """The rollouts of one call of `generate`. Each of the prompts' rows, in `sources`, has `n` consecutive ones."""

    ids: tuple[RowId, ...]
    sources: list[dict[str, Any]]
    n: int
    rollouts: list[Rollout]
    truncated: list[bool]  # for each prompt that the flow built and that could be truncated, whether it was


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
        """`tokenizer` is first called to sample. `replica` is the CPU group of the ranks that sample together.

        It is one of so many `replicas`, which divide `episodes.max_live` among them.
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
            self._episode_context.pause()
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
                self._episode_context.resume()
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
            self._episode_context.close()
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
    def _episode_context(self) -> EpisodeContext:
        return EpisodeContext(self.run_config, self._tokenizer)

    @property
    def _has_episodes(self) -> bool:
        return "_episode_context" in vars(self)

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
        prompts = prompt if "prompt" in call.columns else [prompt] * len(rows)
        if prompt is not None and self._tokenizer.image_layout:
            prompts = [self._with_image_refs(each) for each in prompts]
        sources = [row if prompt is None else row | {"prompt": each} for row, each in zip(rows, prompts, strict=True)]
        rollouts: list[Rollout] = []
        truncated: list[bool] = []
        episodes, caller = dict[Rollout, PlayedEpisode](), zlib.crc32(call.name.encode())
        for row, source, row_id in zip(rows, sources, ids_of(batch), strict=True):
            ids, was_cut = self._encode_prompt(row, source["prompt"], prompt is not None, params.max_new_tokens)
            tokens, images = np.array(ids, dtype=np.int64), placed_images(ids) if self._tokenizer.image_layout else ()
            truncated += [] if was_cut is None else [was_cut]
            seed = (run.seed, call.step, caller, source["_epoch"], source["prompt_index"], *row_id[1:])
            moved = {} if is_sequence(source) else aside(source, ["sample_index"])
            for index in range(n):
                rollouts.append(Rollout(SampleRequest(tokens, (*seed, index), images), params, queue.engine))
                if env is None and agent is None:
                    continue
                given = {moved.get(name, name): value for name, value in without_branches(source).items()}
                given = {name: value for name, value in given.items() if name != "_epoch"} | {"sample_index": index}
                if agent is not None:
                    episodes[rollouts[-1]] = AgentEpisode(self._agent_host, agent, given, call)
                elif env is not None:
                    env_seed, built_from = zlib.crc32(repr(seed).encode()), None if prompt is None else row
                    episodes[rollouts[-1]] = Episode(self._episode_context, env, given, env_seed, call, built_from)
        queue.add(key, rollouts, episodes)
        return _Queued(ids_of(batch), sources, n, rollouts, truncated)

    def _with_image_refs(self, prompt: Prompt) -> Prompt:
        """A prompt that the flow built, with a reference in place of each PIL image."""
        from PIL.Image import Image

        from chatflow.data.image_decoding import BadImage
        from chatflow.data.image_files import inline_image

        to_ref = partial(inline_image, max_pixels=self.run_config.data.max_image_pixels)
        try:
            with_refs: Prompt = replace_leaves(prompt, Image, to_ref)
        except BadImage as error:
            raise Refused(f"{self._name}: an image in a prompt that the flow built cannot be used: {error}") from None
        return with_refs

    def _encode_prompt(
        self, row: Mapping[str, Any], prompt: Prompt, built: bool, new_tokens: int
    ) -> tuple[list[int], bool | None]:
        """The prompt's ids, and whether it was truncated, if the flow `built` it and it could be.

        Such a prompt, as a judge's, is plain text, is not offered the row's tools, and is bounded only by the context.
        """
        data, tokenizer = self.run_config.data, self._tokenizer.for_row(row, tools=not built)
        limit = data.max_prompt_tokens if data.long_prompts == "truncate" else None
        prompt = tokenizer.plain_prompt(prompt, row) if built and prompt else prompt
        was_cut = None
        if built and data.long_prompts == "truncate":
            limit = tokenizer.built_prompt_limit(prompt, self.engine.context, new_tokens)
            was_cut = limit is not None
        try:
            return tokenizer.encode_prompt(prompt, limit, context=self.engine.context), was_cut
        except FarTooLong as error:
            raise Refused(f"{self._name}: {error}; shorten it, or set data.long_prompts to truncate") from None

    def _sequences(self, queued: _Queued, results: Mapping[Rollout, EpisodeResult]) -> Batch:
        records = [
            self._record(queued.sources[at // queued.n], at % queued.n, rollout, results.get(rollout))
            for at, rollout in enumerate(queued.rollouts)
        ]
        if self.run_config.models[self._name].routing_replay:
            records = routed_records(records, queued.rollouts, results, self._replica)
        warn_of_failures(records)
        self._report_truncation(queued.truncated)
        if results:
            by_agents = any(isinstance(result, BranchedResult) for result in results.values())
            (self._agent_host if by_agents else self._episode_context).abandoned.report()
        return from_records(sample_ids(queued.ids, queued.n), records)

    def _report_truncation(self, truncated: list[bool]) -> None:
        if truncated:
            log("prompts_truncated", truncated, reduce="sum")
        if any(truncated) and self._replica.index == 0:
            logging.getLogger("chatflow").warning(
                "%s: %d of %d prompts that the flow built did not fit the model's context of %d tokens in step %d, "
                "and were truncated (data.long_prompts). Shorten them in the flow, where you choose what is lost.",
                *(self._name, sum(truncated), len(truncated), self.engine.context, current_call().step),
            )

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
