"""Runs first in every process that a test starts, through the PYTHONPATH that conftest.py sets."""

import gc
import os
import re
import sys

# Memory is measured with the collector that users have, and with every library that may get imported.
if not os.environ.get("PYTEST_CURRENT_TEST", "").startswith("tests/memory"):
    # Most processes do little but import torch, and by default a fifth of that time goes to collections.
    gc.set_threshold(1_000_000)
    # The command and Ray's workers run as in a plain install. transformers imports these if it finds them.
    if re.search(r"-m rankfold |/default_worker\.py ", " ".join(sys.orig_argv)):
        sys.modules |= dict.fromkeys(("accelerate", "scipy", "sklearn"))
