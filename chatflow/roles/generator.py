"""The half of a policy that samples."""

import math
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from chatflow.config.schema import ModelConfig
from chatflow.data.batch import Batch, from_records, ids_of, records_of
from chatflow.envs.env import Env
from chatflow.envs.episode import Episode, Outcome, Setting
from chatflow.flow.call import current_call, log
from chatflow.flow.role import RankContext, method
from chatflow.flow.trace import MethodSpec
from chatflow.rewards.calls import EventLoop
from chatflow.roles.base import NetworkRole
from chatflow.roles.episodes import check_env, episode_fields, warn_of_failures
from chatflow.roles.sequences import sample_ids, sequence_record
from chatflow.rollout.engine import Rollout, SamplingEngine
from chatflow.rollout.queue import RolloutQueue
from chatflow.rollout.request import SampleRequest, SamplingParams
from chatflow.training.deepspeed.backend import Forward


class Generator(NetworkRole):
    """`generate` also comes in parts, `_begin` to `_collect`, between which any other method may run."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._open: RolloutQueue | None = None
        self._begun: dict[Hashable, Callable[[], Batch]] = {}

    @method
    def generate(
        self,
        batch: Batch,
        n: int = 1,
        *,
        prompt: Any = None,
        temperature: float | None = None,
        env: Callable[[], Env] | None = None,
    ) -> Batch:
        """`n` completions of each row's prompt, or of `prompt`. A `temperature` of 0 is greedy.

        With `env`, a subclass of `cf.Env`, each is an episode of several turns.
        """
        with closing(self._new_queue()) as queue:
            finish = self._enqueue(queue, None, batch, n, prompt=prompt, temperature=temperature, env=env)
            queue.advance(math.inf, self._version)
            return finish()

    def _begin(self, key: Hashable, /, *args: Any, **kwargs: Any) -> None:
        """Queues the rows that `generate` would sample for these arguments."""
        self._open = self._open or self._new_queue()
        self._begun[key] = self._enqueue(self._open, key, *args, **kwargs)

    def _advance(self, seconds: float) -> None:
        """Samples the queued rows for about so long, or until none is left. A collective."""
        if seconds > 0:
            self._open = self._open or self._new_queue()
            self._open.advance(seconds, self._version)

    def _unfinished(self) -> dict[Hashable, int]:
        """For each key that was begun and not collected, how many of its rows have not finished."""
        return self._open.unfinished() if self._open else {}

    def _collect(self, key: Hashable) -> Batch:
        """The result of `generate`, for a key whose rows have all finished."""
        assert self._unfinished()[key] == 0
        return self._begun.pop(key)()

    def _abandon(self) -> None:
        if self._open:
            self._open.close()
        self._open, self._begun = None, {}

    def _new_sampler(self) -> SamplingEngine:
        """The engine for one `generate`, or for all the rows that are begun. `SamplingEngine` says what it must do.

        To sample through another, a subclass overrides this, and sets `_tokenizer` and `_version` in `setup`.
        """
        from chatflow.rollout.builtin.engine import Sampler

        def whole_weights() -> AbstractContextManager[None]:
            self._held.onload()
            return self._engine.gathered() if self._engine else nullcontext()

        budgets = self.config.kv_cache_tokens, self.config.micro_batch_tokens
        return Sampler(self._module, *budgets, self.progress, whole_weights)

    def _new_queue(self) -> RolloutQueue:
        return RolloutQueue(self._new_sampler(), self.mesh.replica_cpu, self.progress)

    @cached_property
    def _setting(self) -> Setting:
        return Setting(self.run_config, self._tokenizer, EventLoop().submit)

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
        env: Callable[[], Env] | None = None,
    ) -> Callable[[], Batch]:
        """Returns what makes the batch, once its rows have finished."""
        call, run = current_call(), self.run_config
        params = self._sampling(run.eval.temperature if call.evaluating and temperature is None else temperature)
        sources = records_of(batch)
        if prompt is not None:
            prompts = prompt if "prompt" in call.columns else [prompt] * len(sources)
            sources = [source | {"prompt": each} for source, each in zip(sources, prompts, strict=True)]
        limit = run.data.max_prompt_tokens if run.data.long_prompts == "truncate" else None
        rows: list[Rollout] = []
        episodes, caller = {}, zlib.crc32(call.name.encode())
        for source, row_id in zip(sources, ids_of(batch), strict=True):
            tokens = np.array(self._tokenizer.encode_prompt(source["prompt"], limit), dtype=np.int64)
            seed = (run.seed, call.step, caller, source["_epoch"], source["prompt_index"], *row_id[1:])
            for index in range(n):
                rows.append(Rollout(SampleRequest(tokens, (*seed, index)), params, queue.engine))
                if env is not None:
                    given = {name: source[name] for name in source if name != "_epoch"} | {"sample_index": index}
                    episodes[rows[-1]] = Episode(self._setting, env, given, zlib.crc32(repr(seed).encode()), call)
        queue.add(key, rows, episodes)

        def finish() -> Batch:
            outcomes = queue.remove(key)
            records = [self._record(sources[at // n], at % n, row, outcomes.get(row)) for at, row in enumerate(rows)]
            warn_of_failures(records)
            return from_records(sample_ids(ids_of(batch), n), records)

        return finish

    def _record(self, source: Mapping[str, Any], index: int, row: Rollout, outcome: Outcome | None) -> dict[Any, Any]:
        logprobs = np.array(row.logprobs, np.float32)
        record = sequence_record(
            source,
            row.whole(),
            np.array([False] * len(row.prompt) + row.drawn),
            self._tokenizer,
            sample_index=index,
            logprobs=logprobs,
            finish_reason="stop" if row.stopped else "length",
            policy_version=min(row.versions, default=self._version),
            token_versions=np.array(row.versions, np.int64),
            sampled_by=self.name,
        )
        record |= episode_fields(outcome) if outcome else {}
        log("entropy", -logprobs)
        log("completion_length", len(logprobs))
        log("cut_off", record["finish_reason"] == "length")
        return record

    def _sampling(self, temperature: float | None) -> SamplingParams:
        sampling = self.run_config.sampling
        return SamplingParams(
            sampling.max_new_tokens,
            sampling.temperature if temperature is None else temperature,
            sampling.top_k,
            sampling.top_p,
            tuple(self._tokenizer.stop_ids if sampling.stop_ids is None else sampling.stop_ids),
            logprob_temperature=sampling.temperature,
        )

    @classmethod
    def _plan(cls, spec: MethodSpec, name: str, arguments: Mapping[str, Any], config: ModelConfig) -> MethodSpec:
        if name == "generate" and arguments.get("env") is not None:
            check_env(arguments["env"])
        return super()._plan(spec, name, arguments, config)

    def _forget(self) -> None:
        """Unfinished rows will have their keys and values computed again, by the weights that they then find."""
        if self._open:
            self._open.engine.forget()

    def _update(self, batches: Sequence[Sequence[int]], run: Callable[[Forward, Sequence[int]], Tensor]) -> None:
        self._forget()
        super()._update(batches, run)

    def _load_weights(self, pairs: Iterable[tuple[str, Tensor]], mix: float = 1.0) -> None:
        self._forget()
        super()._load_weights(pairs, mix)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._forget()
        super().load_state_dict(state)

    def _offload(self) -> None:
        self._forget()
        super()._offload()
