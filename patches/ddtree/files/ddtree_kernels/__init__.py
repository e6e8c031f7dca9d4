"""Keeps the documented `python -m sglang.srt.speculative.ddtree_kernels.gpu_check` working."""
