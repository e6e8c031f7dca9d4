"""Checks that only a GPU can make: `python -m kernels.gpu_check`. The series does not ship them."""
