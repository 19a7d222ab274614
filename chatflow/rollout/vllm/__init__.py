"""vLLM as a sampling engine. The only package that knows it."""
