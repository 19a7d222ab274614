"""The built-in sampling engine: continuous batching on the model that trains."""
