"""The types that a series' `smoke/` files use. `remote/sglang/` implements them.

They run in SGLang's Python, here or on a host, and so keep to Python 3.10's standard library.
"""
