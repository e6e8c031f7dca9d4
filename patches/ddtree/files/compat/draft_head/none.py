"""In this release, DFlash runs the LM head after the drafter's CUDA graph."""


class DraftHead:
    """No head is of this type, so trees compute their own logits."""
