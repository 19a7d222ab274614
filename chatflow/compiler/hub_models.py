"""Chooses the commit of each hub model that a job loads: the one that its run has stored, or else today's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from chatflow.compiler.released_runs import has_trained
from chatflow.config.schema import Config
from chatflow.flow.role import Role
from chatflow.records.errors import ChatflowError, Refused
from chatflow.roles.base import NetworkRole
from chatflow.storage.adapter_folder import hub_base
from chatflow.storage.folder import Folder
from chatflow.storage.hub import Snapshot, cached_commit, is_hub_name, pinned_folder, remember_pins, resolve
from chatflow.storage.run_status import read_status

StoredCommit = Callable[[str, str | None], str | None]


@dataclass(frozen=True)
class HubModels:
    """The snapshots of a job's hub models, and of the hub models that its adapters adapt."""

    pins: dict[tuple[str, str | None], Snapshot] = field(default_factory=dict)
    bases: dict[str, Snapshot] = field(default_factory=dict)  # by the name of the model that is an adapter

    def stored(self, earlier: Any) -> dict[str, Any]:
        """What a run records. An `earlier` record's revisions stay, for a job that names their commits outright."""
        known = {key: commit for key, commit in _commits_in(earlier).items() if (key[0], commit) in self.pins}
        known |= {(name, revision or "main"): at.commit for (name, revision), at in self.pins.items()}
        commits = [
            {"repository": name, "revision": ref, "commit": at} for (name, ref), at in known.items() if ref != at
        ]
        return {"commits": commits, "bases": {name: str(base) for name, base in self.bases.items()}}

    def differences(self, stored: Any) -> Iterator[str]:
        """Those of the adapters' bases. A model's own commit is its `revision`, which is compared as a setting."""
        bases = stored.get("bases") if isinstance(stored, dict) else None
        for name, before in bases.items() if isinstance(bases, dict) else ():
            if name in self.bases and before != str(self.bases[name]):
                yield f"models.{name}.path: the adapter's base was {before} and is now {self.bases[name]}"


def pin_models(
    config: Config, roles: Mapping[str, type[Role]], run: Callable[[], Folder | None]
) -> tuple[Config, HubModels, list[str]]:
    """`config` with a commit as the `revision` of each hub model, the snapshots, and any warnings.

    `run` gives the folder of the job's stored run. It is called only if there is a hub model.
    """
    hub, models, warnings = HubModels(), dict(config.models), []
    pin = partial(_pin, hub, cache(partial(_stored_commits, run)))
    for name, role in roles.items():
        model, is_network = models[name], issubclass(role, NetworkRole)
        path, commit = model.path or "", None
        try:
            if is_hub_name(path):
                commit = pin(path, model.revision).commit
            elif model.revision:
                warnings.append(f"models.{name}.revision: only a hub model has revisions, so this has no effect")
            if is_network and path and (base := hub_base(pinned_folder(path, commit))):
                hub.bases[name] = pin(*base, of_adapter=path)
        except Refused as error:
            if is_network or model.revision:  # the path of a custom role may name anything
                raise Refused(f"models.{name}.path: {error}") from None
        if commit != model.revision:
            models[name] = model.model_copy(update={"revision": commit})
    return config.model_copy(update={"models": models}), hub, warnings


def _pin(
    hub: HubModels, stored: Callable[[], StoredCommit], repository: str, revision: str | None, of_adapter: str = ""
) -> Snapshot:
    if (repository, revision) not in hub.pins:
        wanted = stored()(repository, revision) or revision
        try:
            snapshot = hub.pins.get((repository, wanted)) or resolve(repository, wanted)
        except Refused as error:
            if of_adapter:
                raise Refused(f"{of_adapter} is a PEFT adapter, and its base model cannot be read: {error}") from None
            raise
        hub.pins[repository, revision] = hub.pins[repository, snapshot.commit] = snapshot
        remember_pins(hub.pins)
    return hub.pins[repository, revision]


def _commits_in(record: Any) -> dict[tuple[str, str], str]:
    with suppress(KeyError, TypeError):
        return {(each["repository"], each["revision"]): str(each["commit"]) for each in record["commits"]}
    return {}


def _stored_commits(run: Callable[[], Folder | None]) -> StoredCommit:
    """What a repository and a revision stand for in a run that has trained."""
    with suppress(ChatflowError, ValueError, KeyError, TypeError):  # the run says what is wrong with its folder
        folder = run()
        if folder and (status := read_status(folder)) and (status.committed_step or has_trained(folder)):
            if "hub" not in (status.contents or {}):
                return cached_commit  # an earlier release stored none, and last loaded what the cache has
            commits = _commits_in(status.contents["hub"])
            return lambda repository, revision: commits.get((repository, revision or "main"))
    return lambda repository, revision: None
