from chatflow.schedule.loading import LoadQueue
from chatflow.schedule.placement import WorkerGroupSpec


def queue_of(**groups):
    """Each keyword gives a worker group's devices, and whether it offloads."""
    worker_groups = {
        name: WorkerGroupSpec(name, name, "main", slots, offloads=offloads)
        for name, (slots, offloads) in groups.items()
    }
    queue = LoadQueue(worker_groups)
    for name in worker_groups:
        queue.add(name)
    return queue, list(worker_groups)


def rounds(queue, names):
    return list(iter(lambda: queue.advance(names), []))


def test_rivals_load_in_turn_and_all_others_together():
    queue, names = queue_of(
        reward=((0,), False),
        critic=((0,), False),
        left=((0, 1), True),
        middle=((1, 2), True),
        right=((2, 3), True),
        alone=((4,), True),
    )
    assert [[worker_group for _, worker_group in started] for started in rounds(queue, names)] == [
        ["left", "right", "alone"],
        ["reward", "critic", "middle"],
    ]
    assert [name for name in names if queue.leaves_device(name)] == ["left", "middle", "right"]
    assert not any(map(queue.blocks, names))


def test_a_replacement_waits_for_its_rivals_task_and_offload_and_holds_back_only_their_tasks():
    queue, names = queue_of(actor=((0,), True), ref=((0,), False), apart=((1,), True))
    rounds(queue, names)
    for name in names:
        queue.used(name)
    queue.add("ref")
    assert queue.advance(["ref", "apart"]) == []
    assert queue.advance(names) == [("offload", "actor")]
    assert queue.advance(["ref", "apart"]) == []
    assert queue.advance(names) == [("load", "ref")]
    assert queue.advance(["actor", "apart"]) == []
    assert [name for name in names if queue.blocks(name)] == ["actor", "ref"]
    assert queue.advance(names) == [] and not any(map(queue.blocks, names))
