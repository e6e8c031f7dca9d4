"""Adapts a process in memory as it imports SGLang. No file of the tree is touched."""
