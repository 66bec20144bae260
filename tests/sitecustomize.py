"""Runs first in every process that a test starts, through the PYTHONPATH that conftest.py sets."""

import gc
import os

# Most of them do little but import torch, and by default a fifth of that time goes to collections.
# Memory is measured with the collector that users have.
if not os.environ.get("PYTEST_CURRENT_TEST", "").startswith("tests/memory"):
    gc.set_threshold(1_000_000)
