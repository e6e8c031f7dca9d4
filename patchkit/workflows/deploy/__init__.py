"""Deploy the verified tree to hosts, roll it back, and report their status."""
