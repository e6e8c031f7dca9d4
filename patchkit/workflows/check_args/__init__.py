"""`patchkit check-args`: SGLang's own argument handling, with its failures explained.

Every module but `workflow` also runs in SGLang's Python, so it uses only the standard library.
"""
