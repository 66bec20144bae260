"""Tiny models, references and process helpers that the tests share."""
