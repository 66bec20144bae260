"""The parts of the sequential pass, which `stages/fit.py` joins."""
