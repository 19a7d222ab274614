"""DeepSpeed as the training backend. The only package that knows it."""
