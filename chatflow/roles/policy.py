"""The policy role: a causal language model that samples, gives log-probs and trains."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from chatflow.agents.episode import Agent
from chatflow.config.engines import DEFAULT_ENGINE, ENGINES
from chatflow.config.schema import ModelConfig
from chatflow.data.batch import Batch
from chatflow.envs.instance import EnvSource
from chatflow.flow.call import current_call, log
from chatflow.flow.graph import MethodKind
from chatflow.flow.role import method
from chatflow.flow.trace import MethodSpec
from chatflow.records.errors import RunFailed
from chatflow.roles.base import NetworkRole
from chatflow.roles.call_sampling import check_call_settings
from chatflow.roles.episodes import check_agent, check_env
from chatflow.roles.generator import Generator
from chatflow.roles.loaded_model import NetworkLoader, vision_settings
from chatflow.roles.policy_objective import PolicyObjective, log_gap
from chatflow.roles.protocols import NamedWeights
from chatflow.roles.sequences import token_rows
from chatflow.rollout.engine import EngineSetup, SamplingEngine, engine_class


class Policy(NetworkRole):
    """A causal language model that samples, gives log-probs and trains: `role: policy` in a config.

    It holds a `model`, a `trainer` and a `generator`, and also implements `Interruptible` and `AdapterHost`.
    On the workers of an engine that holds its own weights, it has only the generator.

        class Logged(cf.Policy):
            def logprobs(self, seqs):
                cf.log("rows", len(seqs), reduce="sum")
                return super().logprobs(seqs)
    """

    _loss_arguments = ("rows", "entropy", "proximal", "logprobs_at_ids")
    generator: Generator
    weights_in_engine: bool
    """Whether this rank has only an engine with its own copy of the weights, and so no `model` or `trainer`."""

    def _load(self) -> None:
        engine = self.config.sampling_engine
        self.weights_in_engine = engine.holds_weights and self.rank_context.serves_generate
        if not self.weights_in_engine:
            super()._load()
            engine = ENGINES[DEFAULT_ENGINE] if engine.holds_weights else engine  # that one samples elsewhere
        model = None if self.weights_in_engine else self.model
        vision = vision_settings(self.run_config, self.name)
        setup = EngineSetup(self.run_config, self.name, self.mesh, model, self.rank_context.max_new_tokens, vision)
        # A model that was handed in only plays outputs back. Like one that is only exported, it is never sampled.
        is_idle = self.rank_context.model or self.rank_context.export_format
        started = SamplingEngine() if is_idle else engine_class(engine).start(setup)
        self.generator = Generator(
            self.name,
            self.run_config,
            lambda: self.tokenizer,
            started,
            self.mesh.replica_cpu,
            self.counters,
            self.mesh.dp_size,
        )

    def _network_loader(self) -> NetworkLoader:
        from chatflow.models.language import LanguageModel  # seconds, which the driver need not spend

        return LanguageModel.load

    @method(kind=MethodKind.GENERATE)
    def generate(
        self,
        batch: Batch,
        n: int = 1,
        *,
        prompt: Any = None,
        temperature: float | None = None,
        env: EnvSource | None = None,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        agent: Agent | None = None,
    ) -> Batch:
        """`n` completions of each row's prompt, or of `prompt`. A `temperature` of 0 is greedy.

        With `env`, a subclass of `cf.Env`, each is an episode of several turns. With `agent`, a function or a
        `cf.Command`, each is an episode in which that agent calls the policy through an endpoint.

        `max_new_tokens`, `stop`, `top_p` and `top_k` replace the run's `sampling` settings for this call.
        `stop=[]`, `top_p=1` and `top_k=0` switch those off.
        """
        settings = {"max_new_tokens": max_new_tokens, "stop": stop, "top_p": top_p, "top_k": top_k}
        return self.generator.generate(
            batch, n, prompt=prompt, temperature=temperature, env=env, agent=agent, **settings
        )

    @method(kind=MethodKind.LOGPROBS)
    def logprobs(self, seqs: Batch) -> list[Tensor]:
        """The log-prob of each trained token, at the run's temperature."""
        logprobs = self._logprobs(seqs)
        if logprobs:
            log_gap(seqs, range(len(seqs)), torch.cat(logprobs), self.name, self.counters.version)
        return logprobs

    @method(kind=MethodKind.TOP_LOGPROBS)
    def top_logprobs(self, seqs: Batch, k: int) -> dict[str, list[Tensor]]:
        """The `k` likeliest tokens at each trained token's position, likeliest first, at the run's temperature.

        The fields `ids` and `logprobs` are [tokens, k] for each row, and `chosen` is what `logprobs` would give.
        """
        if k > self._vocabulary:
            raise RunFailed(f"{self.name}.top_logprobs: k is {k}, and the model has {self._vocabulary} ids; lower k")
        rows, width = [replace(row, top=k) for row in token_rows(seqs, self.name)], 2 + 2 * k
        sizes, temperature = [length * width for length in seqs["length"]], self.run_config.sampling.temperature
        flat = self.model.infer(rows, sizes, lambda output: output.T.flatten(), temperature)
        tables = [each.view(-1, width) for each in flat]
        return {
            "chosen": [table[:, 0] for table in tables],
            "logprobs": [table[:, 2 : 2 + k] for table in tables],
            "ids": [table[:, 2 + k :].long() for table in tables],
        }

    def base_logprobs(self, seqs: Batch) -> list[Tensor]:
        from chatflow.models.lora import adapters_off

        with adapters_off(self.model.network.model):
            return self._logprobs(seqs, replays=False)  # a reference chooses its own experts

    def _logprobs(self, seqs: Batch, replays: bool = True) -> list[Tensor]:
        rows, temperature = token_rows(seqs, self.name if replays else None), self.run_config.sampling.temperature
        return self.model.infer(rows, seqs["length"], lambda output: output[0], temperature)

    @method(writes=True, kind=MethodKind.TRAIN)
    def train(
        self,
        loss: Callable[..., Tensor],
        seqs: Batch,
        *,
        mini_batches: int = 1,
        epochs: int = 1,
        entropy_coef: float = 0.0,
        **inputs: Any,
    ) -> None:
        """As for any model, and `entropy_coef` times the mean entropy of a token is taken off the loss."""
        objective = PolicyObjective(
            loss,
            seqs,
            inputs,
            temperature=self.run_config.sampling.temperature,
            entropy_coef=entropy_coef,
            model=self.name,
            counters=self.counters,
            vocabulary=self._vocabulary,
        )
        stale = self.run_config.schedule.max_staleness > 0
        if not current_call().evaluating:
            self.generator.reset_cache()
            if stale:
                self._check_staleness(seqs)
        # Where the sampler's log-probs are not the trainer's, a loss may ask for the trainer's from before the call.
        exact = self.model.dtype == torch.float32 and self.config.sampling_engine.matches_trainer and not stale
        # A band is applied in any case, since `old` may come from another model or an op.
        if objective.wants("proximal") and (not exact or inputs.get("importance_band") is not None):
            objective.proximal = self._logprobs(seqs) if mini_batches * epochs > 1 else "current"
        self.trainer.train(seqs, objective, mini_batches, epochs)

    def _check_staleness(self, seqs: Batch) -> None:
        version = self.counters.version - (self.counters.trained_in == self.step)
        most = self.run_config.schedule.max_staleness
        sampled = zip(seqs["sampled_by"], seqs["policy_version"], strict=True)
        ages = [version - oldest for model, oldest in sampled if model == self.name]
        log("staleness", ages)
        if max(ages, default=0) > most:
            raise RunFailed(
                f"in step {self.step}, {self.name} was given a row that it sampled {max(ages)} steps of training ago, "
                f"and schedule.max_staleness is {most}; run the command again to sample it afresh"
            )

    def begin_rollouts(self, key: Hashable, /, *args: Any, **kwargs: Any) -> None:
        self.generator.begin(key, *args, **kwargs)

    def advance_rollouts(self, seconds: float) -> None:
        self.generator.advance(seconds)

    def unfinished_rollouts(self) -> dict[Any, int]:
        return self.generator.unfinished()

    def collect_rollouts(self, key: Hashable) -> Batch:
        return self.generator.collect(key)

    def abandon_rollouts(self) -> None:
        self.generator.abandon()

    def load_weights(self, weights: NamedWeights, mix: float = 1.0) -> None:
        self.generator.reset_cache()
        if not self.weights_in_engine:
            super().load_weights(weights, mix)
        elif mix == 1:
            self.generator.engine.load_weights(weights)
        else:
            raise ValueError("an engine's weights are a copy, which can be replaced but not averaged")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.generator.reset_cache()
        super().load_state_dict(state)

    def apply_budgets(self) -> None:
        if not self.weights_in_engine:
            super().apply_budgets()
        self.generator.engine.set_budgets(self.config.kv_cache_tokens, self.config.micro_batch_tokens)

    def offload(self) -> None:
        self.generator.reset_cache()
        self.generator.engine.sleep()
        if not self.weights_in_engine:
            super().offload()

    def onload(self) -> None:
        if not self.weights_in_engine:
            super().onload()
        self.generator.engine.wake()

    @classmethod
    def plan_call(cls, spec: MethodSpec, arguments: Mapping[str, Any], config: ModelConfig) -> MethodSpec:
        if spec.kind is MethodKind.GENERATE:
            if arguments.get("env") is not None:
                check_env(arguments["env"])
            # An argument that an override declares may mean something else. It is checked if it is passed on.
            own = () if cls.generate is Policy.generate else inspect.signature(cls.generate).parameters
            check_call_settings({name: value for name, value in arguments.items() if name not in own})
            if arguments.get("agent") is not None and "agent" not in own:
                check_agent(arguments["agent"], arguments.get("env"))
        if spec.kind is MethodKind.TOP_LOGPROBS and (type(k := arguments.get("k", 1)) is not int or k < 1):
            raise ValueError(f"k must be a whole number from 1, not {k!r}")
        return super().plan_call(spec, arguments, config)
