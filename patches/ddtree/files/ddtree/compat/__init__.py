"""Typed access to the parts of SGLang that change between releases.

Each module here was picked for this release when the ddtree series was applied, so no
other module needs to ask which release it runs in.
"""
