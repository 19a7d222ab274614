"""The driver's record of the budgets that a run has lowered for a lack of memory, which its folder keeps."""

import logging
from collections.abc import Mapping
from typing import Literal, get_args

from chatflow.config.schema import Config
from chatflow.records.errors import OutOfMemory, RunFailed
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.records.run_files import BUDGETS
from chatflow.records.shortage import OWN_STATE, BudgetKey, LoweredBudget, Shortage
from chatflow.runtime.failures import describe_shortage
from chatflow.runtime.messages import Program
from chatflow.schedule.tasks import TaskId
from chatflow.storage.budget_file import StoredBudget, StoredBudgets, read_budgets, write_budgets
from chatflow.storage.folder import Folder

BUDGETED_TASKS = TaskKind.GENERATE, TaskKind.TRAIN, TaskKind.CALL
"""The tasks of a model whose memory depends on its budgets."""
_log = logging.getLogger("chatflow")


class LoweredBudgets:
    """The budgets that a run has lowered. Each holds for as long as the config has the value that it replaced."""

    def __init__(self, config: Config, folder: Folder | None = None) -> None:
        """`config` is the user's, in which a budget may be `auto`. Without a `folder`, nothing is remembered."""
        self._config, self._folder = config, folder
        self._lowered: dict[str, dict[BudgetKey, int]] = {}
        # For each model, the step and node that last ran out of memory, and its lowered budgets before that.
        self._before: dict[str, tuple[tuple[int, str] | None, dict[BudgetKey, int]]] = {}
        if folder:
            self._read(folder)

    def of(self, model: str | None) -> Mapping[str, int]:
        """The model's lowered budgets, by their keys. A worker takes those that are below its own."""
        return dict(self._lowered.get(model or "", {}).items())

    def note(self, group_id: GroupId, task: TaskId | None, lowered: LoweredBudget) -> None:
        """Stores a lower budget and warns of it, unless another rank has already gone as low."""
        model, known = group_id.model, self._lowered.get(group_id.model, {})
        old = min(lowered.old, known.get(lowered.key, lowered.old))
        if lowered.new >= old:
            return
        if model not in self._before or self._before[model][0] != _work(task):
            self._before[model] = _work(task), known
        self._lowered[model] = {**known, lowered.key: lowered.new}
        self._write()
        _log.warning(
            "%s ran out of memory in %s%s. Lowering models.%s.%s from %d to %d, and doing the work again.",
            *(group_id, task or "start-up", lowered.what and f", with {lowered.what}"),
            *(model, lowered.key, old, lowered.new),
        )

    def after_failure(
        self, program: Program, group_id: GroupId, task: TaskId | None, shortage: Shortage | None, message: str
    ) -> RunFailed:
        """The error to raise for a rank that ran out of memory, and could not do its work again by itself.

        That is `OutOfMemory` if a budget could be lowered. `shortage` is None where the rank cannot say what was at
        fault, as in a custom role's method, or when Ray has killed it.
        """
        name, kind = group_id.model, program.kind_of(task)
        model = program.config.models[name]
        budgets = {key: getattr(model, key) for key in get_args(BudgetKey)}
        budgets |= {key: min(budgets[key], value) for key, value in self.of(name).items()}
        shortage = shortage or _suspect(kind, budgets)
        if shortage.key and (new := shortage.halve(old := budgets[shortage.key])):
            self.note(group_id, task, LoweredBudget(shortage.key, old, new, shortage.what))
            return OutOfMemory(message, group_id, starting=task is None)
        if name in self._before and self._before[name][0] == _work(task):
            self._lowered[name] = self._before.pop(name)[1]  # they did not help, and would only slow a resumed run
            self._write()
        return RunFailed(f"{message}\n{describe_shortage(name, model, shortage, kind)}")

    def _read(self, folder: Folder) -> None:
        if (stored := read_budgets(folder)) is None:
            _log.warning("%s is damaged, so the run goes on with the budgets of its config.", folder / BUDGETS)
        for name, budgets in (stored or {}).items():
            for key, budget in budgets.items():
                if name in self._config.models and budget.configured == self._configured(name, key):
                    self._lowered.setdefault(name, {})[key] = budget.lowered
                    message = "models.%s.%s stays at %d, since the run ran out of memory with more."
                    _log.info(message, name, key, budget.lowered)
        if stored != self._stored():
            self._write()

    def _write(self) -> None:
        if self._folder:
            write_budgets(self._folder, self._stored())

    def _stored(self) -> StoredBudgets:
        return {
            name: {key: StoredBudget(configured=self._configured(name, key), lowered=budgets[key]) for key in budgets}
            for name, budgets in self._lowered.items()
            if budgets
        }

    def _configured(self, name: str, key: BudgetKey) -> int | Literal["auto"]:
        model = self._config.models[name]
        return "auto" if model.is_auto(key) else int(getattr(model, key))


def _work(task: TaskId | None) -> tuple[int, str] | None:
    return (task.step, task.node) if task else None


def _suspect(kind: TaskKind | None, budgets: Mapping[str, int]) -> Shortage:
    """The budget that is likeliest to be at fault in a task of this kind. Sampling has two, and gives up the larger."""
    if kind is TaskKind.GENERATE and budgets["kv_cache_tokens"] > budgets["micro_batch_tokens"]:
        return Shortage("kv_cache_tokens")
    return Shortage("micro_batch_tokens") if kind in BUDGETED_TASKS else OWN_STATE
