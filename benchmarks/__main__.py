"""Runs one suite. Each prints tables and writes JSON, and the same command again resumes it."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench

SUITES = {
    "speed": "a real model's jobs, in plain forward passes",
    "scale": "seconds per layer and memory at the widths of large models",
    "gpu": "every GPU target, and every method in process and on a Ray actor",
    "features": "every command, on a small and a larger model, in process and on Ray",
    "growth": "time and memory at ten times the sequences, layers and text",
    "scaling": "the critical path on many workers, and a projection to H100s",
    "float32": "the solves in float32 against float64, at a 32B model's width",
    "quality": "perplexity of every method",
    "plot": "draws the manual's table of quality",
    "scoring": "streamed scoring against a resident model",
    "inference": "prefill, decoding and memory of a compressed model",
    "decoding": "decoding and memory of real checkpoints",
    "widths": "decoding and memory at every bit width",
}


def parse(arguments):
    listing = "\n".join(f"{name:<10} {about}" for name, about in SUITES.items())
    layout = {"formatter_class": argparse.RawTextHelpFormatter}
    chooser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, **layout)
    chooser.add_argument("suite", choices=SUITES, metavar="SUITE", help=listing)
    name = chooser.parse_args(arguments[:1]).suite
    suite = import_module(f"benchmarks.{name}")
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=suite.__doc__, **layout)
    suite.add_options(parser)
    add = parser.add_argument
    add("--work", type=Path, default=Path("out/benchmarks"), help="for models, stores, logs and results")
    add("--json", type=Path, help="default: SUITE.json in the work folder")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="run only the cases with such a name")
    add("--fresh", action="store_true", help="run finished cases again, as after a change to the code")
    return name, suite, parser.parse_args(arguments[1:])


def main(arguments):
    name, suite, options = parse(arguments)
    bench = Bench(name, options)
    suite.run(bench, options)
    return bench.finish()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
