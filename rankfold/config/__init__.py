"""The job and the recipe: their keys, YAML and JSON Schema. Nothing here imports torch."""
