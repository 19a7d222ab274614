import chatflow as cf
from chatflow.flow.call import Call, running


def test_an_unknown_reduction_is_a_mean_and_is_warned_of_once(caplog):
    with running(call := Call("op", 1)):
        for value in (1, 3):
            cf.log("longest", value, reduce="max")
            cf.log("total", value, reduce="sum")
    assert {name: each.value for name, each in call.metrics.items()} == {"longest": 2, "total": 4}
    assert caplog.messages == [
        """cf.log: the metric "longest" has reduce='max', and is logged as a mean; write "mean" or "sum\""""
    ]
