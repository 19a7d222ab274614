"""The order in which models load. Where one of two colocated models offloads, they may not fit together."""

from collections.abc import Collection, Mapping
from typing import Literal

from chatflow.schedule.placement import Site


class LoadQueue:
    """The sites that have yet to load, at the start of a run or after a loss. It is a pure state machine.

    Two sites are rivals if they share a device and one of them offloads. A site loads while its rivals are idle,
    and once those that can have offloaded. All other sites load at the same time.
    """

    def __init__(self, sites: Mapping[str, Site]) -> None:
        self._sites = sites
        self._rivals = {name: [other for other in sites if _rivals(sites[name], sites[other])] for name in sites}
        self._waiting: list[str] = []
        self._loading: set[str] = set()
        self._on_device: set[str] = set()  # may hold memory that an offload would free

    def add(self, site: str) -> None:
        """The site has new workers, which hold nothing."""
        self._loading.discard(site)
        self._on_device.discard(site)
        if site not in self._waiting:
            self._waiting.append(site)

    def leaves_device(self, site: str) -> bool:
        """Whether the site offloads as soon as it has loaded."""
        return self._sites[site].offloads and bool(self._rivals[site])

    def blocks(self, site: str) -> bool:
        """Whether the site's tasks must wait, for its own loading or for a rival's."""
        return any(name in self._waiting or name in self._loading for name in (site, *self._rivals[site]))

    def used(self, site: str) -> None:
        """The site was given a task, and so may be on its devices."""
        if self._sites[site].offloads:
            self._on_device.add(site)

    def advance(self, idle: Collection[str]) -> list[tuple[Literal["load", "offload"], str]]:
        """What to start now, given the sites whose workers have ended all that they were given."""
        self._loading -= set(idle)
        free, started = set(idle), list[tuple[Literal["load", "offload"], str]]()
        for site in [site for site in self._waiting if site in free]:
            rivals = self._rivals[site]
            # A model that never offloads comes last, so that the others load with all of the memory.
            if not self._sites[site].offloads and any(rival in self._waiting for rival in rivals):
                continue
            if not all(rival in free or rival in self._waiting for rival in rivals):
                continue
            if in_the_way := [rival for rival in rivals if rival in self._on_device]:
                started += [("offload", rival) for rival in in_the_way]
                self._on_device -= set(in_the_way)
                free -= set(in_the_way)
            else:
                started.append(("load", site))
                self._waiting.remove(site)
                self._loading.add(site)
                free.remove(site)
        return started


def _rivals(site: Site, other: Site) -> bool:
    return site is not other and (site.offloads or other.offloads) and not set(site.devices).isdisjoint(other.devices)
