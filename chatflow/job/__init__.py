"""Runs a checked job: the main loop, the data cursor, the run folder and recovery.

Start at `run.run_job`, which sets a run up, and `loop.MainLoop.run`, which trains it. `resume_checks` leads to the
modules that compare a job with a stored run. `evaluate`, `forks`, `checkpoint_export` and `replay` each serve a
command.
"""
