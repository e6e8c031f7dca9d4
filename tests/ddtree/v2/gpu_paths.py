"""A launch plugin: the worker's Triton kernels for the block and its commit, as on a GPU."""

from patchkit.remote.cpu_shim.hooks import edit

WORKER = "sglang.srt.speculative.dflash_worker_v2"

edit(WORKER, "supports_gpu_triton = is_cuda()", "supports_gpu_triton = True")
# The worker would catch a kernel's error and go on without it.
edit(WORKER, "self._use_triton_accept_bonus = False", "raise")
