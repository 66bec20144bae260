"""Every measured figure of the docs: `python -m benchmarks SUITE`, from the repository's root, on Linux."""
