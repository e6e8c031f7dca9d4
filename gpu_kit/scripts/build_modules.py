"""Build, with nvcc and no GPU, the modules that the servers would otherwise build one at a time.

build_modules.py CAPABILITY flashinfer HEAD_DIM[-window]...
build_modules.py CAPABILITY sglang TREE
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

BF16 = torch.bfloat16
Build = Callable[[], object]


def flashinfer_modules(capability: str, variants: Sequence[str]) -> list[Build]:
    if not torch.cuda.is_available():
        os.environ["FLASHINFER_CUDA_ARCH_LIST"] = capability
    from flashinfer.jit import gen_batch_prefill_module
    from flashinfer.jit.quantization import gen_quantization_module

    specs = [gen_quantization_module()]  # Packs a custom mask into bits.
    for variant in variants:
        size, _, window = variant.partition("-")
        types, sizes = (BF16, BF16, BF16, torch.int32), (int(size), int(size))
        specs.append(gen_batch_prefill_module("fa2", *types, *sizes, 0, bool(window), False, False))
    return [spec.build_and_load for spec in specs]


def sglang_modules(capability: str, tree: str) -> list[Build]:
    """A module's cache key holds the path of its source, so they are built from the tree."""
    sys.path.insert(0, tree)
    from sglang.jit_kernel import (
        activation,
        clamp_position,
        kvcache,
        norm,
        resolve_future_token_ids,
        rope,
        utils,
    )

    utils.get_jit_cuda_arch()
    utils._CUDA_ARCH = utils.ArchInfo(*map(int, capability.split(".")), "")
    # SGLang sets this around each build and then restores it, which threads would race on.
    os.environ["TVM_FFI_CUDA_ARCH_LIST"] = capability
    return [
        partial(activation._jit_activation_module, BF16),
        partial(rope._jit_fused_rope_module, True, 128, BF16),
        partial(norm._jit_qknorm_module, 128, BF16),
        # Bytes of one token's keys in a layer: the toys', then the real shapes'.
        *(partial(kvcache._jit_kvcache_module, size) for size in (256, 2048)),
        partial(clamp_position._jit_clamp_position_module, torch.int64),
        partial(resolve_future_token_ids._jit_resolve_future_token_ids_module, torch.int64),
    ]


def main() -> None:
    capability, library, *rest = sys.argv[1:]
    os.nice(10)  # Stage 1 runs meanwhile, and times its launches.
    if library == "flashinfer":
        builds = flashinfer_modules(capability, rest)
    else:
        builds = sglang_modules(capability, rest[0])
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", len(builds)))) as pool:
        jobs = [pool.submit(build) for build in builds]
    if errors := [str(error) for job in jobs if (error := job.exception())]:
        raise SystemExit("\n".join(errors))
    print(f"{len(builds)} modules built for compute capability {capability}, and loaded")


if __name__ == "__main__":
    main()
