"""DDTree: tree speculative decoding over DFlash drafts (arXiv 2604.12989).

DFlash drafts a block of positions in one forward pass, and verifies the likeliest token
of each as a chain. DDTree verifies the likeliest prefixes as a tree, and accepts the
path that the target picks. Start reading at worker.py.
"""
