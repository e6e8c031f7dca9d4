"""DDTree's Triton kernels, each beside a plain PyTorch reference.

Imports are relative and need only torch and triton, since this folder is copied into SGLang.
Shapes use B for the batch, W for the tree's width (budget + 1), D for the drafted positions and
V for the vocabulary.
"""
