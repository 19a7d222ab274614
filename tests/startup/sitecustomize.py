"""Python runs this file at the start of each process of the tests, since `conftest.py` puts it on PYTHONPATH."""

import atexit
import gc

# Most of these processes do little but import, and at the default of 700 a fifth of that time goes to the collector.
gc.set_threshold(50_000)
# The interpreter's last collections would spend another two seconds on torch and transformers.
atexit.register(gc.freeze)
