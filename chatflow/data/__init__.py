"""Reading datasets, the order of their rows, and the batch type."""
