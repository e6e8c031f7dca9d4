"""Read patches in the forms in which people pass them around, and work out which files they mean.

Only `import` guesses. What it stores is a clean diff, which `patchkit.diffs` reads strictly.
"""
