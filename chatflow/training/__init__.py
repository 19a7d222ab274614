"""The optimizer step, and the backends that hold and train a network."""
