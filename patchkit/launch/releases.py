"""Tells SGLang's generations apart by what a tree holds, since nightlies have odd numbers."""

from __future__ import annotations

from pathlib import Path


def asks_platform_about_triton(package: Path) -> bool:
    """True from 0.5.22, which also moved to a newer transformers and Triton."""
    interface = package / "srt" / "platforms" / "interface.py"
    return interface.is_file() and b"supports_triton" in interface.read_bytes()
