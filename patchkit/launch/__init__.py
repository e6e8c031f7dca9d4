"""The API that a series' `smoke/` files use to start SGLang servers and talk to them.

It runs in SGLang's Python, here or on a host, and so keeps to Python 3.10's standard library.
"""
