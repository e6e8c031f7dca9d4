"""Where a Python is, and how patchkit's agent is started there."""
