"""Pull, patch, verify and deploy SGLang."""

__version__ = "0.1.0"
