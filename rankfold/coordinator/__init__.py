"""The stages of a job as plain loops. `pipeline.py` calls them in order."""
