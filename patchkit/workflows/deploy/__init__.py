"""Deploy the verified tree to hosts, take it back, and see how they stand."""
