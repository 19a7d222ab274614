"""DeepSpeed's 1F1B schedule for one stage of a pipeline, as chatflow's actions."""

from chatflow.training.backend import Action


def one_f_one_b(micro_batches: int, stages: int, stage: int) -> list[Action]:
    """The schedule pairs each send with its receive, so blocking ones cannot deadlock.

    A stage keeps the activations of at most one micro-batch more than there are stages after it.
    """
    from deepspeed.runtime.pipe import schedule

    actions = {
        schedule.ForwardPass: Action.FORWARD,
        schedule.SendActivation: Action.SEND_FORWARD,
        schedule.RecvGrad: Action.RECEIVE_BACKWARD,
        schedule.BackwardPass: Action.BACKWARD,
        schedule.SendGrad: Action.SEND_BACKWARD,
    }
    steps = schedule.TrainSchedule(micro_batches, stages, stage).steps()
    return [actions[type(instruction)] for step in steps for instruction in step if type(instruction) in actions]
