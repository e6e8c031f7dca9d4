"""The module that knows which GPU and kernel libraries are present."""

from sglang.srt.utils import common as device_utils

__all__ = ["device_utils"]
