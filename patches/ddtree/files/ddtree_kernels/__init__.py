"""The module path at which DDTree's manual runs `gpu_check` with `python -m`."""
