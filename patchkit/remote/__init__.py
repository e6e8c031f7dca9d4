"""Code that also runs in another Python. It uses only the standard library of Python 3.10."""
