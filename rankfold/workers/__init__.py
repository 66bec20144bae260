"""What the workers do. Each holds a shard of the sequences and, at any time, one layer.

`stages/` has a function for each stage's work on a layer. Every worker runs it, top to bottom, and they meet
in collectives. The same code runs alone in the coordinator's process and in Ray actors.
"""
