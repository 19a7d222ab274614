from chatflow.records.groups import GroupId
from chatflow.schedule.loading import LoadQueue
from chatflow.schedule.placement import WorkerGroupSpec

ACTOR, REF, APART = map(GroupId, ("actor", "ref", "apart"))


def queue_of(**settings):
    """Each keyword gives a worker group's devices, and whether it offloads."""
    worker_groups = {
        GroupId(name): WorkerGroupSpec(GroupId(name), name, "main", slots, offloads=offloads)
        for name, (slots, offloads) in settings.items()
    }
    queue = LoadQueue(worker_groups)
    for group in worker_groups:
        queue.add(group)
    return queue, list(worker_groups)


def rounds(queue, groups):
    return list(iter(lambda: queue.advance(groups), []))


def test_rivals_load_in_turn_and_all_others_together():
    queue, groups = queue_of(
        reward=((0,), False),
        critic=((0,), False),
        left=((0, 1), True),
        middle=((1, 2), True),
        right=((2, 3), True),
        alone=((4,), True),
    )
    assert [[group.model for _, group in started] for started in rounds(queue, groups)] == [
        ["left", "right", "alone"],
        ["reward", "critic", "middle"],
    ]
    assert [group.model for group in groups if queue.leaves_device(group)] == ["left", "middle", "right"]
    assert not any(map(queue.blocks, groups))


def test_a_replacement_waits_for_its_rivals_task_and_offload_and_holds_back_only_their_tasks():
    queue, groups = queue_of(actor=((0,), True), ref=((0,), False), apart=((1,), True))
    rounds(queue, groups)
    for group in groups:
        queue.used(group)
    queue.add(REF)
    assert queue.advance([REF, APART]) == []
    assert queue.advance(groups) == [("offload", ACTOR)]
    assert queue.advance([REF, APART]) == []
    assert queue.advance(groups) == [("load", REF)]
    assert queue.advance([ACTOR, APART]) == []
    assert [group for group in groups if queue.blocks(group)] == [ACTOR, REF]
    assert queue.advance(groups) == [] and not any(map(queue.blocks, groups))


def test_only_colocated_groups_that_are_no_rivals_count_as_loading_together():
    queue, groups = queue_of(actor=((0, 1), False), ref=((1,), False), reward=((0,), True), alone=((2,), False))
    assert [queue.loading_with(group) for group in groups] == [2, 2, 1, 1]
