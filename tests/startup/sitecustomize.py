"""Python runs this file at the start of each process of the tests, since `conftest.py` puts it on PYTHONPATH."""

import gc

# Most of these processes do little but import, and at the default of 700 a fifth of that time goes to the collector.
gc.set_threshold(50_000)
