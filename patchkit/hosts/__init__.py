"""Reaching a host, and the agent that does the work there."""
