"""What one worker does to one layer and its shard of the data.

Each step is a plain function whose first argument is the worker's state, so the same code runs in the
coordinator's process and in a Ray actor.
"""
