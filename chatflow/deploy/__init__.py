"""Describes a run to Kubernetes."""
