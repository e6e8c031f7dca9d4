"""Code that runs in another Python: a host's, or the one that has SGLang's dependencies.

It uses only the standard library of Python 3.10, `patchkit.errors` and `patchkit.launch`, and its
imports are absolute. `agent`, `service.discover` and what they import also run on 3.8, which may
be all that a host has on its PATH. docs/architecture.md explains how it gets there.
"""
