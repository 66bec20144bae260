"""A report as people read it: the page, the model card, and the warnings that they share."""
