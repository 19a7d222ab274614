"""One episode of an agent, as a coroutine: the agent runs with a key of its own, within the run's limits."""

import asyncio
import contextvars
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from chatflow.agents.chat import Endpoint
from chatflow.agents.command import CommandFailed
from chatflow.agents.host import AgentHost
from chatflow.agents.rows import agents_row
from chatflow.agents.session import AgentSession
from chatflow.config.scrubbing import scrub
from chatflow.config.source import user_traceback
from chatflow.envs.branches import BranchedResult, SampleBranchTurn
from chatflow.envs.content import valid_text
from chatflow.envs.returns import read_reward
from chatflow.flow.call import Call, log, running
from chatflow.records.scores import WITHIN_RANGE, quoted
from chatflow.user_code import Raised, in_thread, with_timeout

Agent = Callable[[dict[str, Any], Endpoint], Any]
"""Plays one episode on a row of the data, and returns its reward, or None to leave it unscored. It may be async."""


class AgentEpisode:
    """One sample of `generate(batch, agent=...)`, which `play` runs to its end."""

    def __init__(self, host: AgentHost, agent: Agent, row: Mapping[str, Any], call: Call) -> None:
        self.host, self._agent, self._row, self._call = host, agent, row, call
        self._limits = host.config.episodes

    async def play(self, sample: SampleBranchTurn, context: int | None, max_new_tokens: int) -> BranchedResult:
        """Runs the episode. `context` is the model's context length, and `max_new_tokens` the limit of one turn.

        A failure of the agent is recorded in the result. One abandoned thread too many raises `RunFailed`.
        """
        tokenizer = self.host.tokenizer.for_row(self._row, tools=False)
        session = AgentSession(tokenizer, self._row, self._limits, sample, context, max_new_tokens, self.host.images)
        row = await agents_row(self._row, self.host.images)
        result = BranchedResult(self._row["prompt"], reward=math.nan)
        with running(replace(self._call, metrics=result.metrics, stop_reasons=None)):  # so that an agent can log
            async with self.host.serving(session) as endpoint:
                agent = self.host.start_agent(with_timeout(partial(self._run, row, session, endpoint), None))
                try:
                    in_time = await self._wait(agent, session)
                finally:
                    await self.host.end_agents([agent])
            self._record_turns(session, result)
        if in_time:
            self._record_reward(agent, result)
            result.error = result.error and result.error.replace(endpoint.api_key, "<the episode's key>")
        else:
            result.finish_reason = "timeout"
            result.error = (
                f"the agent had not ended after {self._limits.max_seconds:g} s in all (episodes.max_seconds), "
                "not counting its waits for the model"
            )
            await self.host.abandoned.require_room()
        if result.error or session.limit_reached:  # this ended every branch, whatever ended its last turn
            result.branches = [branch._replace(finish_reason=result.finish_reason) for branch in result.branches]
        return result

    async def _run(self, row: dict[str, Any], session: AgentSession, endpoint: Endpoint) -> Any:
        call = partial(self._agent, row, endpoint)
        session.clock.start()
        if inspect.iscoroutinefunction(self._agent) or inspect.iscoroutinefunction(type(self._agent).__call__):
            return await call()
        context = contextvars.copy_context()  # so that the thread can call `cf.log`
        returned = await in_thread(lambda: context.run(call), self.host.abandoned)
        return await returned if inspect.isawaitable(returned) else returned

    async def _wait(self, agent: asyncio.Task[Any], session: AgentSession) -> bool:
        """Waits for the agent to end or to use up its time, and returns whether it ended."""
        while not agent.done() and (left := self._limits.max_seconds - session.clock.seconds) > 0:
            await asyncio.wait([agent], timeout=max(left, 0.01))
        return agent.done()

    def _record_turns(self, session: AgentSession, result: BranchedResult) -> None:
        (result.branches, result.last), turns = session.branches(), session.turns()
        result.turn_count = len(turns)
        if result.branches:
            last = result.branches[result.last]
            result.transcript, result.text, result.finish_reason = last.transcript, last.text, last.finish_reason
        result.finish_reason = session.limit_reached or result.finish_reason
        log("branches", len(result.branches))
        log("tool_calls", sum(len(turn.written.called) for turn in turns), reduce="sum")

    def _record_reward(self, agent: asyncio.Task[Any], result: BranchedResult) -> None:
        try:
            returned = agent.result()
        except Exception as raised:
            cause = raised.error if isinstance(raised, Raised) else raised
            error = str(cause) if isinstance(cause, CommandFailed) else user_traceback(cause)
        except asyncio.CancelledError:
            error = "the agent's task was cancelled"
        else:
            if (reward := read_reward(returned)) is not None:
                result.reward = reward
                return
            error = f"the agent returned {quoted(returned)}; return a reward that is {WITHIN_RANGE}, or None"
        result.finish_reason, result.error = "error", valid_text(scrub(error))
