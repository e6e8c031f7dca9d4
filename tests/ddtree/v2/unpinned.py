"""A plugin: host caches are not registered with CUDA."""

from patchkit.remote.sglang.cpu_shim.hooks import after_import


def unpin(module):
    module._cuda_host_register = lambda *args, **kwargs: None


after_import("sglang.srt.mem_cache.pool_host.common", unpin)
