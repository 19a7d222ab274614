"""The bookkeeping of which row each of vLLM's requests samples for."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from chatflow.rollout.engine import Rollout
from chatflow.rollout.vllm.images import raw_places

RawChoice = tuple[bytes, str, tuple[int, ...]]
"""The experts that were chosen at some positions, with the dtype and with one position's shape."""
Output = tuple[str, list[int], list[float], bool, RawChoice | None]
"""A request's id, its new tokens and their log-probs, whether vLLM has ended it, and its new choices of experts."""


class LiveRequests:
    """The requests that vLLM holds. Each samples the rest of one row's turn, and outlives a time slice.

    No id is used twice, so a token that vLLM had under way for an aborted request never reaches a row.
    """

    def __init__(self) -> None:
        self._rows: dict[str, Rollout] = {}
        self._priorities: dict[Rollout, int] = {}
        self._aborted: list[str] = []
        self._counter = itertools.count(1)

    def __len__(self) -> int:
        return len(self._rows)

    def set_rows(self, rows: Sequence[Rollout], sliced: bool) -> list[dict[str, Any]]:
        """Aborts the requests of all other rows, and returns a new request for each row that needs one.

        With `sliced`, sampling may pause before a request ends.
        """
        # A row keeps its priority, so that its next turn does not wait behind rows that came later.
        self._priorities = {row: self._priorities.get(row) or next(self._counter) for row in rows}
        for request_id in [request_id for request_id, row in self._rows.items() if row not in self._priorities]:
            self._abort(request_id)
        live = set(self._rows.values())
        return [self._open(row, sliced) for row in rows if row.remaining_tokens and row not in live]

    def add_tokens(self, outputs: Iterable[Output]) -> None:
        for request_id, tokens, logprobs, finished, routing in outputs:
            row = self._rows[request_id]
            if routing:
                choice = np.frombuffer(routing[0], routing[1]).reshape(-1, *routing[2])
                row.routing.add(choice if choice.itemsize == 1 else choice.astype(np.int16))
            for token, logprob in zip(tokens, logprobs, strict=True):
                if row.remaining_tokens:  # one step may have given more tokens than a stop string needed
                    row.add(token, logprob)
            row.routing.truncate(len(row.prompt) + len(row.tokens) - 1)
            if finished:
                del self._rows[request_id]
            elif not row.remaining_tokens:  # vLLM has no tokenizer, so only the row sees a stop string
                self._abort(request_id)

    def abort_all(self) -> None:
        self._aborted += self._rows
        self._rows, self._priorities = {}, {}

    def take_aborted(self) -> list[str]:
        """The aborts that vLLM has not been told of. It must learn of them before its next step."""
        aborted, self._aborted = self._aborted, []
        return aborted

    def _abort(self, request_id: str) -> None:
        del self._rows[request_id]
        self._aborted.append(request_id)

    def _open(self, row: Rollout, sliced: bool) -> dict[str, Any]:
        """A request as built-in types, because vLLM's process does not have chatflow."""
        request_id, params = str(next(self._counter)), row.params
        self._rows[request_id] = row
        return {
            "id": request_id,
            "priority": self._priorities[row],
            "tokens": row.whole().tolist(),
            "images": list(map(raw_places, row.images)),
            "routed": row.routing.length,
            "seed": int(row.stream.integers(2**63)),
            "max_tokens": row.remaining_tokens,
            "temperature": params.temperature,
            "logprob_temperature": params.logprob_temperature,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "stop_ids": params.stop_ids,
            "streamed": sliced or params.stop is not None,  # a report in each step takes vLLM some time
        }
