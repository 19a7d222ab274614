"""The file in which a run folder keeps the budgets that the run has lowered for a lack of memory."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from chatflow.records.run_files import BUDGETS
from chatflow.records.shortage import BudgetKey
from chatflow.storage.folder import Folder, Missing


class StoredBudget(BaseModel):
    """A lowered budget, with the value in the config that it replaces."""

    model_config = ConfigDict(strict=True)
    configured: int | Literal["auto"]
    lowered: PositiveInt


StoredBudgets = Mapping[str, Mapping[BudgetKey, StoredBudget]]
"""By the model's name, and then by the budget's key."""
_FILE = TypeAdapter(StoredBudgets)


def read_budgets(folder: Folder) -> StoredBudgets | None:
    """The stored budgets, which are empty where there is no file. None if the file is damaged."""
    try:
        return _FILE.validate_json(folder.read(BUDGETS))
    except Missing:
        return {}
    except ValidationError:
        return None


def write_budgets(folder: Folder, budgets: StoredBudgets) -> None:
    """Removes the file if there are no `budgets`."""
    if budgets:
        folder.write(BUDGETS, _FILE.dump_json(budgets, indent=1))
    else:
        folder.remove(BUDGETS)
