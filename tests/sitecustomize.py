"""Runs first in every process that a test starts, through the PYTHONPATH that conftest.py sets."""

import gc

# Most of them do little but import torch, and by default a fifth of that time goes to collections.
gc.set_threshold(1_000_000)
