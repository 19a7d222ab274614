"""Finds the fastest placement that fits: by trying all where they are few, and otherwise by annealing."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from chatflow.config.degrees import degrees_of
from chatflow.planner.allocations import Allocation, Allocations, Budgets
from chatflow.planner.devices import Cluster
from chatflow.planner.estimator import Estimator
from chatflow.planner.space import DeviceRange, Space
from chatflow.planner.workload import Workload
from chatflow.records.groups import GroupId

FEW = 3000  # up to so many placements are all tried
# A placement that does not fit costs this times its fullness, so that a search heads for one that does.
_UNFIT = 1e12
_ROUND, _IDLE_ROUNDS = 500, 8  # proposals, and rounds without a gain
_MOST_DEVICES = 16384


@dataclass(frozen=True)
class Found:
    """A placement that a search has tried."""

    allocations: Allocations
    budgets: dict[str, Budgets]
    cost: float  # seconds a step

    @property
    def fits(self) -> bool:
        return self.cost < _UNFIT


class Search:
    """One search for the fastest placement. The same seed gives the same plan, unless the time limit ends it."""

    def __init__(self, estimator: Estimator, seed: int, *, only_fit: bool = False) -> None:
        """With `only_fit`, any placement that fits will do, and the estimator needs no speeds."""
        self._estimator, self._only_fit, self._random = estimator, only_fit, random.Random(seed)
        self._space = space = Space(estimator)
        # Each placement's cost, and whether that is exact or only a lower bound.
        self._costs: dict[tuple[tuple[GroupId, Allocation], ...], tuple[float, bool]] = {}
        self._deadline = math.inf
        self.best = self.colocated = Found({}, {}, math.inf)
        layouts = {group_id: space.layouts(group_id, space.whole[1]) for group_id in space.required}
        # It starts from each worker group's fastest layout, and from the one that holds least.
        self.cost({group_id: each[0] for group_id, each in layouts.items()})
        self.cost({group_id: min(each, key=partial(estimator.held, group_id)) for group_id, each in layouts.items()})
        self.exhaustive = self.timed_out = False

    @property
    def tried(self) -> int:
        return len(self._costs)

    def consider(self, allocations: Allocations) -> None:
        """Tries a known placement, if it is one of the search's."""
        if allocations.keys() >= {*self._space.required} and all(
            self._space.is_range(allocation[:2]) for allocation in allocations.values()
        ):
            self.cost(allocations)

    def colocate(self, seconds: float, few: float = FEW) -> None:
        """Searches only for the baseline, which has every worker group on all devices."""
        self._explore([self._space.whole], time.monotonic() + seconds / 3, few)

    def run(self, seconds: float, few: float = FEW) -> None:
        deadline = time.monotonic() + seconds
        self.colocate(seconds, few)
        self._explore(self._space.ranges, deadline, few)

    def _explore(self, ranges: Sequence[DeviceRange], deadline: float, few: float) -> None:
        self._deadline, every = deadline, self._space.every(ranges, few)
        if every is None:
            self._anneal(ranges)
        for allocations in every or ():
            if self._ended():
                break
            self.cost(allocations, self.best.cost)
        self.exhaustive = every is not None and not self.timed_out

    def cost(self, allocations: Allocations, above: float = math.inf) -> float:
        """Seconds a step. Stops early, with a lower bound, once the step is known to take longer than `above`."""
        space, estimator, allocations = self._space, self._estimator, self._space.normalized(allocations)
        cost, exact = self._costs.get(key := tuple(allocations.items()), (0.0, False))
        if exact or cost > above:
            return cost
        full = estimator.fullness(estimator.loads(allocations, None))
        if full > 1 and _UNFIT * full > above:
            self._costs[key] = _UNFIT * full, False
            return _UNFIT * full
        budgets = space.budgets(allocations)
        if (full := estimator.fullness(estimator.loads(allocations, budgets))) > 1 or self._only_fit:
            cost, exact = _UNFIT * full * (full > 1), True
        else:
            durations = estimator.durations(allocations, budgets)
            cost = estimator.bound(allocations, durations)
            if exact := cost <= above:
                cost = estimator.simulate(allocations, durations)[0]
        self._costs[key] = cost, exact
        if exact:
            found = Found(allocations, budgets, cost)
            self.best = min(self.best, found, key=_merit)
            if all(
                allocation[:2] == space.whole
                for group_id, allocation in allocations.items()
                if group_id.model in estimator.workload.model_info or group_id.method
            ):
                self.colocated = min(self.colocated, found, key=_merit)
        return cost

    def _ended(self) -> bool:
        if self._only_fit or not self.best.fits:  # the time limit is no reason to say that nothing fits
            return self.best.fits
        late = time.monotonic() > self._deadline
        self.timed_out |= late
        return late

    def _anneal(self, ranges: Sequence[DeviceRange]) -> None:
        """Simulated annealing. Rounds start alternately cool from the best placement, and hot from the baseline."""
        idle, hot = 0, False
        while idle < (2 if len(ranges) == 1 or not self.best.fits else _IDLE_ROUNDS) and not self._ended():
            before, allocations = self.best.cost, self.colocated.allocations if hot else self.best.allocations
            cost = self.cost(allocations)
            for step in range(_ROUND):
                if self._ended():
                    return
                heat = (0.4 if hot else 0.08) * 0.02 ** (step / _ROUND)
                accepted = cost * math.exp(heat * self._random.expovariate(1))
                if (new := self.cost(proposal := self._propose(allocations, ranges), accepted)) <= accepted:
                    allocations, cost = proposal, new
            self._polish(allocations, cost)
            idle, hot = 0 if self.best.cost < before * (1 - 1e-3) else idle + 1, not hot

    def _polish(self, allocations: Allocations, cost: float) -> None:
        """Tries every layout of one worker group after another, on the devices that it has."""
        for group_id in list(allocations):
            for allocation in self._space.options(group_id, [allocations[group_id][:2]]):
                if (
                    not self._ended()
                    and (new := self.cost(other := {**allocations, group_id: allocation}, cost)) < cost
                ):
                    allocations, cost = other, new

    def _propose(self, old: Allocations, ranges: Sequence[DeviceRange]) -> Allocations:
        space, draw, allocations = self._space, self._random, dict(old)
        worker_groups = [*space.required, *space.optional]
        group_id, other, move = draw.choice(worker_groups), draw.choice(worker_groups), draw.random()
        allocation = allocations.get(group_id)
        edges = sorted({edge for each in allocations.values() for edge in each[:2]} | {*space.whole})
        if allocation and move < 0.08 and group_id in space.optional:
            del allocations[group_id]
        elif allocation and move < 0.16 and space.may_offload(group_id, allocation):
            allocations[group_id] = allocation._replace(offload=not allocation.offload)
        elif move < 0.4 or len(ranges) == 1:  # another layout, for one worker group or for two that crowd each other
            for each in (group_id, other)[: draw.randint(1, 2)]:
                self._allocate(allocations, each, allocations[each][:2] if each in allocations else draw.choice(ranges))
        elif move < 0.65:  # to devices that begin and end where other worker groups' do
            for each in (group_id, other)[: draw.randint(1, 2)]:
                start, stop = sorted(draw.sample(edges, 2))
                self._allocate(allocations, each, (start, stop))
        elif move < 0.75:
            self._allocate(allocations, group_id, draw.choice(ranges))
        else:
            cut = draw.choice([span for span in ranges if span[0] == 0])[1]
            if move < 0.87 and len(edges) > 2:  # shifts a border, with all that touch it
                border = draw.choice(edges[1:-1])
                for each, (start, stop, *_) in old.items():
                    if border in (start, stop):
                        self._allocate(allocations, each, (cut, stop) if start == border else (start, cut))
            else:  # divides the cluster between some worker groups
                for each in draw.sample(worker_groups, draw.randint(1, len(worker_groups))):
                    self._allocate(allocations, each, draw.choice([(0, cut), (cut, space.whole[1])]))
        return allocations

    def _allocate(self, allocations: dict[GroupId, Allocation], group_id: GroupId, span: DeviceRange) -> None:
        """Moves a worker group to `span`, in a random layout that favours fast ones, if the span has any."""
        if self._space.is_range(span) and (layouts := self._space.layouts(group_id, span[1] - span[0])):
            layout = layouts[int(len(layouts) * self._random.random() ** 3)]
            allocation = layout._replace(start=span[0], stop=span[0] + layout.size)
            offload = (
                group_id in allocations
                and allocations[group_id].offload
                and self._space.may_offload(group_id, allocation)
            )
            allocations[group_id] = allocation._replace(offload=offload)


def _merit(found: Found) -> tuple[float, int]:
    """A sort key. Of two placements that are as fast, it prefers the simpler."""
    parts = sum(
        1 + allocation.offload + sum(degree > 1 for degree in degrees_of(allocation).values()) + allocation.zero
        for allocation in found.allocations.values()
    )
    return round(found.cost, 9), parts


def smallest_cluster(workload: Workload, cluster: Cluster) -> Cluster | None:
    """The first larger cluster of these GPUs on which a search finds room."""

    def has_room(larger: Cluster) -> bool:
        search = Search(Estimator(workload, larger), workload.config.seed, only_fit=True)
        search.run(math.inf, few=0)
        return search.best.fits

    alone = Estimator(workload, replace(cluster, nodes=1, per_node=1))
    one_copy_of_each = dict.fromkeys(Space(alone).required, Allocation(0, 1))
    least = alone.fullness(alone.loads(one_copy_of_each, None))
    clusters = [larger for larger in _growing(cluster) if larger.size >= least]
    return next(filter(has_room, clusters)) if clusters and has_room(clusters[-1]) else None


def _growing(cluster: Cluster) -> Iterator[Cluster]:
    """One node fills up to 8 devices first. Past 16 nodes, the steps are of about an eighth."""
    while cluster.nodes == 1 and cluster.per_node < 8:
        yield (cluster := replace(cluster, per_node=cluster.per_node + 1))
    while cluster.size < _MOST_DEVICES:
        step = 2 ** max(cluster.nodes.bit_length() - 4, 0)
        yield (cluster := replace(cluster, nodes=(cluster.nodes // step + 1) * step))
