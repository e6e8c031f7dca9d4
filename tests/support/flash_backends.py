"""A launch plugin: plain PyTorch in place of the FlashInfer and FlashAttention kernels.

SGLang's own backends for them then run on a CPU, and the output is right only if they hand the
kernels the right mask, page tables and offsets. Each kernel is one operator, so a graph records
its arguments as it would a real launch's.
"""

import os

import torch
from torch import Tensor

from patchkit.launch.shim.hooks import after_import, edit_where_found

ATTENTION = "sglang.srt.layers.attention."


def _attend(q, k, v, allowed, scale, sinks=None):
    """q is [queries, heads, dim], k and v [keys, kv heads, dim], allowed [queries, keys]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->qhk", q, k) * scale).masked_fill(~allowed[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.expand_as(lse))
    return torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse


def _by_index(queries, keys, causal, window):
    """Both libraries align the last query with the last key."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return ((behind >= 0) | (not causal)) & ((behind <= window) | (window < 0))


@torch.library.custom_op("standin::flashinfer_prefill", mutates_args=())
def flashinfer_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
) -> Tensor:
    out, mask_start = torch.zeros_like(q), 0
    for request in range(len(qo_indptr) - 1):
        rows = slice(*qo_indptr[request : request + 2].tolist())
        slots = kv_indices[slice(*kv_indptr[request : request + 2].tolist())].long()
        shape = (rows.stop - rows.start, len(slots))
        allowed = _by_index(*shape, causal and mask is None, window)
        if mask is not None:
            allowed &= mask[mask_start : mask_start + allowed.numel()].view(shape).bool()
            mask_start += allowed.numel()
        out[rows] = _attend(q[rows], k[slots], v[slots], allowed, scale)[0]
    return out


class PagedPrefill:
    """As FlashInfer's wrapper: under graphs, a mask is used iff a buffer for it was given."""

    def __init__(self, *_args, use_cuda_graph=False, custom_mask_buf=None, **buffers):
        self.graphed, self.mask = use_cuda_graph, custom_mask_buf
        self.is_cuda_graph_enabled, self._custom_mask_buf = use_cuda_graph, custom_mask_buf
        names = ("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf")
        self.tables = [buffers.get(name) for name in names]

    def begin_forward(self, qo_indptr, kv_indptr, kv_indices, *_args, custom_mask=None, **_options):
        tables = [qo_indptr, kv_indptr, kv_indices]
        if custom_mask is not None:
            size = int((qo_indptr.diff() * kv_indptr.diff()).sum())
            assert custom_mask.dtype == torch.bool and custom_mask.numel() >= size
            custom_mask = custom_mask[:size].clone()
        if not self.graphed:
            self.tables, self.mask = tables, custom_mask
            return
        for buffer, table in zip(self.tables, tables, strict=True):
            buffer[: len(table)] = table
        if custom_mask is not None:
            assert self.mask is not None, "the graph was captured without a mask buffer"
            self.mask[: len(custom_mask)] = custom_mask

    plan = begin_forward

    def forward(self, q, kv, causal=False, sm_scale=None, window_left=-1, **_options):
        window = -1 if window_left is None else window_left
        return flashinfer_prefill(q, *kv, *self.tables, self.mask, causal, window, sm_scale)


@torch.library.custom_op("standin::flash_attention", mutates_args=())
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor,
    key_lens: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    out, lse = torch.zeros_like(q), q.new_zeros(q.shape[:2])
    for request, length in enumerate(key_lens.tolist()):
        rows = slice(*query_starts[request : request + 2].tolist())
        pages = page_table[request, : -(-length // k.shape[1])].long()
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k, v))
        allowed = _by_index(rows.stop - rows.start, length, causal, window)
        out[rows], lse[rows] = _attend(q[rows], keys, values, allowed, scale, sinks)
    return out, lse.T.contiguous()


def flash_attn_with_kvcache(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, **more):
    tables = (page_table, cache_seqlens, cu_seqlens_q, more.get("sinks"))
    shape = (more["causal"], more["window_size"][0], more["softmax_scale"])
    out, lse = flash_attention(q, k_cache, v_cache, *tables, *shape)
    return (out, lse) if more.get("return_softmax_lse") else out


def merge_states(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a, lse_b)
    return out_a * (lse_a - lse).exp()[..., None] + out_b * (lse_b - lse).exp()[..., None], lse


def plan_on_the_host(wrapper, qo_indptr, kv_indptr, *args, kv_lens_host, **options):
    """SGLang's plan for a chain trusts the host's lengths. Only later rows can be padding."""
    assert kv_lens_host[0] == kv_indptr[1]
    PagedPrefill.plan(wrapper, qo_indptr, kv_indptr, *args, **options)


def _use_plain_flashinfer(module):
    module.fast_prefill_plan = plan_on_the_host
    module.BatchPrefillWithPagedKVCacheWrapper = PagedPrefill
    # Built at start-up and never run: prefill is paged here, and there is no plain decoding.
    module.BatchPrefillWithRaggedKVCacheWrapper = PagedPrefill
    module.BatchDecodeWithPagedKVCacheWrapper = PagedPrefill


def _use_plain_flash_attention(module):
    module.flash_attn_with_kvcache = flash_attn_with_kvcache
    module.merge_state_v2_wrapper = merge_states

    def use_plain_kernels(backend, _capability):
        backend._get_scheduler_metadata = backend._get_fa_runtime_policy = None
        backend._fa_kernels = {3: (None, flash_attn_with_kvcache)}

    # Later releases load their kernels here, after asking the device.
    module.FlashAttentionBackend._init_flash_attention_functions = use_plain_kernels
    module.current_device_index = lambda: 0
    _as_ampere(module)


def _as_ampere(module):
    module.get_device_capability = lambda *_device: (8, 6)


os.environ.update(SGLANG_FLASHINFER_USE_PAGED="1", SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1")
edit_where_found(ATTENTION + "flashinfer_backend", r'device="cuda"', 'device="cpu"')
after_import(ATTENTION + "flashinfer_backend", _use_plain_flashinfer)
after_import(ATTENTION + "flashattention_backend", _use_plain_flash_attention)
after_import(ATTENTION + "attention_registry", _as_ampere)
