"""A first trial of chatflow on one GPU. docs/gpu.md says what it runs and how to read its output."""
