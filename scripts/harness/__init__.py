"""Tiny models, configs, ranks and loopback clusters, which the tests and the longer checks in `scripts/` share."""
