"""Reward functions: in the signatures of TRL, verl and OpenRLHF, over HTTP, and built in."""
