"""Routed experts, a slice of a bank at a time, through the sums and solves of a single matrix."""
