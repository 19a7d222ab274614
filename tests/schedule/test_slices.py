from chatflow.schedule.scheduler import Scheduler
from chatflow.schedule.slices import SLICE_SECONDS, Report, Slices
from chatflow.schedule.tasks import Task, TaskId


def task(step, name="generate", devices="0", form="open"):
    return Task(TaskId(step, name), frozenset(), frozenset(devices), (step,), form=form)


def test_new_prompts_go_to_the_replicas_whose_rows_have_finished():
    slices = Slices(3)
    slices.end([Report(None, False, rows) for rows in (16, 0, 7)])
    assert slices.assign(TaskId(1, "generate"), [(0,), (1,), (2,), (3,)], 4) == [[], [(0,), (1,), (3,)], [(2,)]]


def test_a_task_ends_when_every_replica_has_returned_its_rows_and_no_slice_runs_while_rows_wait():
    slices, first, second = Slices(2), task(1), task(2)
    slices.open(first)
    slices.open(second)
    assert slices.begin() == (first, 0)
    slices.assign(first.id, [(0,), (1,)], 1)
    assert slices.end([Report(first.id, False, 0), Report(None, False, 1)]) == []
    assert slices.begin() == (second, SLICE_SECONDS)
    slices.assign(second.id, [(0,)], 1)
    assert slices.end([Report(second.id, False, 0), Report(None, False, 1)]) == [second]
    assert [each.id.step for each in slices.following()] == [1]
    assert slices.end([Report(None, False, 0), Report(first.id, False, 0)]) == [first]
    assert slices.following() == []


def test_samplers_go_on_while_a_sync_waits_for_the_trainer_and_then_give_way():
    scheduler = Scheduler([])
    save, sync = task(1, "save", "0", "whole"), task(2, "sync", "01", "whole")
    first, second = task(3, devices="1", form="slice"), task(4, devices="1", form="slice")
    scheduler.admit([save, sync, first])
    assert [each for each, _ in scheduler.start()] == [save, first]
    scheduler.finish(save.id)
    assert scheduler.start() == []
    scheduler.finish(first.id)
    scheduler.admit([second])
    assert [each for each, _ in scheduler.start()] == [sync]


def test_two_samplers_that_end_their_slices_in_turn_do_not_starve_a_sync():
    scheduler, sync = Scheduler([]), task(2, "sync", "01", "whole")
    left, right, again = (task(step, devices=device, form="slice") for step, device in ((3, "0"), (4, "1"), (5, "0")))
    scheduler.admit([left, right])
    scheduler.start()
    scheduler.finish(left.id)
    scheduler.admit([sync, again])
    assert scheduler.start() == []
    scheduler.finish(right.id)
    assert [each for each, _ in scheduler.start()] == [sync]
