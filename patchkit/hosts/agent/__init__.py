"""The agent: the code that runs on a host, streamed to it for each command.

It uses the standard library of Python 3.10 and relative imports, and nothing else. `serve`,
`discover` and what they import also run on 3.8, which may be all that a host has on its PATH.

An operation is a function here that takes a `Session` and keyword arguments, and returns or
yields JSON values and bytes. `Connection.call("module.function", ...)` runs it.
"""
