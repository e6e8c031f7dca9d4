"""Finding or building a Python environment that can run SGLang."""
