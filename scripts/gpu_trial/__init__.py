"""A first trial of chatflow on one GPU. docs/first-run.md says what it runs and how to read its output."""
