"""Keyed, checked artifacts. docs/formats.md describes the layout."""
