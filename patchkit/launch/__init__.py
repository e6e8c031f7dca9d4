"""Runs a tree of SGLang for real: environments, CPU shims, servers and jobs.

`environment`, `cpu_environment`, `installer` and `places` run in patchkit's own Python. The rest
also runs in SGLang's, here or on a host, and so keeps to Python 3.10's standard library.
"""
