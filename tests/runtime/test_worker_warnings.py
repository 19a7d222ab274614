import logging

from chatflow.runtime.ray.worker_warnings import MAX_WARNINGS, Collector, log_warnings, sends_warnings


def rank(*warnings, result=("answer", "payload")):
    logger = logging.Logger("a worker's")
    logger.addHandler(Collector())

    @sends_warnings
    def call():
        logger.info("only a notice")
        for warning in warnings:
            logger.warning("%s", warning)
        return result

    return call()


def test_the_driver_logs_each_warning_of_a_call_once_whichever_rank_gave_it(caplog):
    seen, results = set(), [rank("both"), rank("both", "second's"), rank()]
    assert [(log_warnings(answer, seen), payload) for answer, payload in results] == [("answer", "payload")] * 3
    assert log_warnings(rank("at the start", result=None), set()) is None
    assert caplog.messages == ["both", "second's", "at the start"]


def test_a_flood_of_warnings_is_cut_and_says_so(caplog):
    log_warnings(rank(*range(10 * MAX_WARNINGS))[0], set())
    assert len(caplog.messages) == MAX_WARNINGS + 1 and "left out" in caplog.messages[-1]
