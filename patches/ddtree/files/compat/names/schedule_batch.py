"""Names whose module differs between releases."""

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.model_executor.forward_batch_info import ForwardMode

__all__ = ["ForwardMode", "Req"]
