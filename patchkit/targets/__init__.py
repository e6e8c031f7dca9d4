"""Reach a host, and start patchkit's agent there."""
