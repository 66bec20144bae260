"""The process of one case: a function's name, its arguments as JSON, and the file for its answer."""

import json
import logging
import re
import sys
from pathlib import Path
from pkgutil import resolve_name

if __name__ == "__main__":
    target, arguments, answer = sys.argv[1:]
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("rankfold").setLevel(logging.INFO)
    result = resolve_name(target)(**json.loads(arguments))
    # Sampling can miss a short peak, and `getrusage` would count the parent's.
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    Path(answer).write_text(json.dumps(result | {"own_peak": peak}))
