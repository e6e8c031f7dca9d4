"""What SGLang 1.0.1's Triton backend asks `sglang-kernel` about the card."""


def is_arch_support_pdl() -> bool:
    """Programmatic dependent launch only lets kernels overlap, and changes no result."""
    return False
