import tests.support.tree_step  # noqa: F401 (switches the interpreter on)
