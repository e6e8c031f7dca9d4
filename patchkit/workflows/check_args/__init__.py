"""`patchkit check-args`: SGLang's own argument handling, with its failures explained.

The part that runs in SGLang's Python is `patchkit.remote.jobs.check_args`.
"""
