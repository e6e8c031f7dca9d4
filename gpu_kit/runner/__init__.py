"""Runs the kit's checks and writes the report. It needs only the standard library."""
