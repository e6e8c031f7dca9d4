"""A launch plugin: the worker's Triton kernels for the block and its commit, as on a GPU."""

from patchkit.remote.cpu_shim.hooks import rewrite

WORKER = "sglang.srt.speculative.dflash_worker_v2"


def edit(old, new):
    def change(source):
        assert old in source, f"{WORKER} does not hold {old!r}"
        return source.replace(old, new)

    rewrite(WORKER, change)


edit("supports_gpu_triton = is_cuda()", "supports_gpu_triton = True")
# The worker would catch a kernel's error and go on without it.
edit("self._use_triton_accept_bonus = False", "raise")
