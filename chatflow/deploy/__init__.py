"""Describes a run to Kubernetes or to Slurm."""
