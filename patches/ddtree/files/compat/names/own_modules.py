"""Names whose module differs between releases."""

from sglang.srt.managers.req import Req
from sglang.srt.model_executor.forward_mode import ForwardMode

__all__ = ["ForwardMode", "Req"]
