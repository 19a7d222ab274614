"""Times a run's last tenth in turns with the second tenth of its twin.

A machine can drift by more than a tenth within minutes. In turns of a few seconds, both runs meet the same machine.
"""

import time
from statistics import median

TURN_STEPS = 40  # a whole number of saves and evaluations


class Turns:
    def __init__(self, job, twin):
        self._job, self._twin, self._steps = job, twin, job.config["steps"]
        self.seconds = []  # of each turn: the job's and then the twin's

    def wait_for(self, step):
        """As `Job.wait_for`. In the job's last tenth, the two take turns for as long as a whole turn fits."""
        job, twin = self._job, self._twin
        job.wait_for(min(step, self._steps * 9 // 10))
        while job.step + TURN_STEPS < step:
            own = _timed_turn(job)
            job.pause()
            if self.seconds:
                twin.go_on()
            else:
                twin.start()
                twin.wait_for(self._steps // 10)
            self.seconds.append((own, _timed_turn(twin)))
            twin.pause()
            job.go_on()
        job.wait_for(step)

    def close(self):
        self._twin.driver.kill()
        self._twin.wait_for(None)

    def ms_a_step(self):
        """The twin's and the job's, and the median of the turns' ratios."""
        own, twins = (1000 * median(each) / TURN_STEPS for each in zip(*self.seconds, strict=True))
        return twins, own, median(late / early for late, early in self.seconds)


def _timed_turn(job):
    began = time.monotonic()
    job.wait_for(job.step + TURN_STEPS)
    return time.monotonic() - began
