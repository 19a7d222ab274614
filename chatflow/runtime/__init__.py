"""Runs an execution graph: the driver, the workers, and the executors between them."""
