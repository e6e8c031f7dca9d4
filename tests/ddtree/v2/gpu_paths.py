"""A launch plugin: the worker's Triton kernels for the block and its commit, as on a GPU."""

from types import SimpleNamespace
from unittest import mock

from patchkit.remote.sglang.cpu_shim.hooks import after_import, rewrite

WORKER = "sglang.srt.speculative.dflash_worker_v2"


def edit(old, new):
    def change(source):
        assert old in source, f"{WORKER} does not hold {old!r}"
        return source.replace(old, new)

    rewrite(WORKER, change)


edit("supports_gpu_triton = is_cuda()", "supports_gpu_triton = True")
# The worker would catch a kernel's error and go on without it.
edit("self._use_triton_accept_bonus = False", "raise")


def keep_the_chain_as_tuples(module):
    """Where a release has them, SGLang allows them only on a GPU."""
    pools = module.KVCacheConfigurator
    if (enabled := getattr(pools, "_linear_lossless_verify_enabled", None)) is None:
        return

    def as_on_a_gpu(self):
        with mock.patch.object(module, "get_platform", lambda: SimpleNamespace(is_cuda=True)):
            return enabled(self)

    pools._linear_lossless_verify_enabled = as_on_a_gpu


def replay_without_ptx(module):
    module._REPLAY_USE_PTX = False


after_import("sglang.srt.mem_cache.kv_cache_configurator", keep_the_chain_as_tuples)
after_import("sglang.srt.layers.attention.hybrid_linear_attn_backend", replay_without_ptx)
