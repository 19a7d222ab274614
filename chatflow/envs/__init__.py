"""Environments, their tools, and the multi-turn episodes that a policy plays in them."""
