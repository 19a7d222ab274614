"""The mishaps of the soak test. Each leaves a job that is running, and should leave its result alone."""

import signal
import time

from chatflow.storage.folder import Folder

OUTAGE_SECONDS = 15


def killed_rank(job, switches):
    job.workers("actor")[-1].kill()


def killed_driver(job, switches):
    job.driver.kill()
    job.wait_for(None)
    job.start()


def dead_reward(job, switches):
    _fail_while(job, switches / "dead reward", "faults.max_unscored_steps")


def killed_op_worker(job, switches):
    job.workers("ops-0")[0].kill()


def store_outage(job, switches):
    job.relay.is_down = True
    time.sleep(OUTAGE_SECONDS)
    job.relay.is_down = False


def stop_by_signal(job, switches):
    _stop(job)
    job.start()


def one_rank_out_of_memory(job, switches):
    """Each time, the last rank has room for half as many tokens as before."""
    room = switches / "room"
    (switches / "new").write_text(str(int(room.read_text()) // 2 if room.exists() else 512))
    (switches / "new").replace(room)


def failing_evaluation(job, switches):
    _fail_while(job, switches / "failing evaluation", "ConnectionError")


def hung_rank(job, switches):
    job.workers("actor")[0].suspend()


def damaged_checkpoint(job, switches):
    _stop(job)
    checkpoints = Folder(job.config["output_dir"]) / "checkpoints"
    newest = max(
        (name for name in checkpoints.names() if name.startswith("files-")), key=lambda name: int(name.split("-")[1])
    )
    files = checkpoints / newest / "actor"
    _flip_a_bit(files, next(name for name in files.names() if name.endswith(".safetensors")), -1)
    job.start()


def killed_reference(job, switches):
    job.workers("ref")[0].kill()


def damaged_log_line(job, switches):
    _stop(job)
    _flip_a_bit(Folder(job.config["output_dir"]), "tasks.jsonl", -2)
    job.start()


MISHAPS = (
    *(killed_rank, killed_driver, dead_reward, killed_op_worker, store_outage, stop_by_signal),
    *(one_rank_out_of_memory, failing_evaluation, hung_rank, damaged_checkpoint, killed_reference, damaged_log_line),
)
# What `run.log` must have gained by the time that the run is over a mishap.
LOGGED = {
    killed_rank: "Replacing actor",
    killed_driver: "Resuming after step",
    dead_reward: "error: no sample was scored",
    killed_op_worker: "Replacing ops-0",
    store_outage: "warning",
    stop_by_signal: "stopped by a signal",
    one_rank_out_of_memory: "micro_batch_tokens",
    failing_evaluation: "ConnectionError",
    hung_rank: "actor hung",
    damaged_checkpoint: "is damaged",
    killed_reference: "Replacing ref",
    damaged_log_line: "Resuming after step",
}


def _stop(job):
    job.driver.send_signal(signal.SIGTERM)
    job.expect(job.wait_for(None) == 1, "a signal did not stop it")


def _fail_while(job, switch, cause):
    switch.touch()
    job.expect(job.wait_for(None) == 1 and cause in job.log.read_text()[-3000:], f"it did not fail with {cause}")
    switch.unlink()
    job.start()


def _flip_a_bit(folder, name, offset):
    data = bytearray(folder.read(name))
    data[offset] ^= 1
    folder.write(name, data)
