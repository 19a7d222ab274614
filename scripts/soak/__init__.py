"""The soak test: a run of many steps with mishaps, in which nothing may be lost and nothing may grow."""
