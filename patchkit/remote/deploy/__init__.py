"""Deploying a tree into the installed package as one transaction, and undoing it."""
