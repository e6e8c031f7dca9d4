"""The packages that a Python has installed: where they are, their files, and their RECORDs."""
