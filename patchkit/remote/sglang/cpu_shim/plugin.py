"""The CPU as an out-of-tree platform, for releases that ask their platform about Triton."""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class InterpretedTritonPlatform(CpuSRTPlatform):
    # SGLang refuses DFlash on its own CPU platform, but asks an out-of-tree one.
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(supports_triton=True)

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return True

    def get_default_attention_backend(self) -> str:
        return "triton"

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return "triton"

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == "triton"

    def get_dispatch_key_name(self) -> str:
        """A hybrid model's convolution has a Triton version but no plain PyTorch one."""
        return "triton"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True
