"""Whole commands, timed in turn with the tools that they replace."""
