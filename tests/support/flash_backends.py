"""A launch plugin: plain PyTorch in place of the FlashInfer and FlashAttention kernels.

SGLang's own backends for them then run on a CPU, and the output is right only if they hand the
kernels the right mask, page tables and offsets. Each kernel is one operator, so a graph records
its arguments as it would a real launch's. Each refuses the shapes and types that the real one does,
and also a read past a table, which the real one would not notice.
"""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from patchkit.remote.sglang.cpu_shim.hooks import after_import, edit_where_found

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
    mask_indptr: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
) -> Tensor:
    out = torch.zeros_like(q)
    for request in range(len(qo_indptr) - 1):
        rows = slice(*qo_indptr[request : request + 2].tolist())
        slots = kv_indices[slice(*kv_indptr[request : request + 2].tolist())].long()
        shape = (rows.stop - rows.start, len(slots))
        assert len(slots) == kv_indptr[request + 1] - kv_indptr[request], "past the page table"
        allowed = _by_index(*shape, causal and mask is None, window)
        if mask is not None:
            cell = torch.arange(allowed.numel()).view(shape)
            allowed &= (mask[mask_indptr[request] + cell // 8] >> cell % 8 & 1).bool()
        out[rows] = _attend(q[rows], k[slots], v[slots], allowed, scale)[0]
    return out


def _packed(mask, query_starts, key_starts):
    """As FlashInfer's segment_packbits, in little bit order."""
    sizes = (query_starts.diff() * key_starts.diff()).tolist()
    assert mask.dtype == torch.bool and mask.numel() >= sum(sizes)
    blocks = mask[: sum(sizes)].split(sizes)
    parts = [torch.from_numpy(np.packbits(block.numpy(), bitorder="little")) for block in blocks]
    return torch.cat(parts), torch.tensor([0, *map(len, parts)]).cumsum(0)


class PagedPrefill:
    """As FlashInfer's wrapper: under graphs, a mask is used iff a buffer for it was given.

    It has the private attributes that SGLang's own plan, `fast_prefill_plan`, reads and writes.
    """

    TABLES = ("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf")
    MASK = ("custom_mask_buf", "mask_indptr_buf")
    device, _backend, _max_total_num_rows = torch.device("cpu"), "fa2", None
    _pin_memory_int_workspace_buffer = None

    def __init__(self, workspace, *_args, use_cuda_graph=False, **buffers):
        self._float_workspace_buffer = workspace
        self._int_workspace_buffer = torch.empty(8 << 20, dtype=torch.uint8)
        self.is_cuda_graph_enabled, self._window_left = use_cuda_graph, -1
        self._cached_module = SimpleNamespace(plan=self._schedule)
        for name in (*self.TABLES, *self.MASK, "paged_kv_last_page_len_buf"):
            setattr(self, f"_{name}", buffers.get(name))

    def plan(self, qo_indptr, kv_indptr, kv_indices, last_pages, *_, custom_mask=None, **options):
        assert {x.dtype for x in (qo_indptr, kv_indptr, kv_indices, last_pages)} == {torch.int32}
        assert len(qo_indptr) == len(kv_indptr) == len(last_pages) + 1
        if self.is_cuda_graph_enabled:
            self._max_total_num_rows = self._max_total_num_rows or int(qo_indptr[-1])
            assert qo_indptr[-1] <= self._max_total_num_rows, "more rows than were captured"
            assert len(qo_indptr) == len(self._qo_indptr_buf), "a graph's batch size is fixed"
        self._window_left = options.get("window_left", -1)
        mask = (None, None) if custom_mask is None else _packed(custom_mask, qo_indptr, kv_indptr)
        values = (qo_indptr, kv_indptr, kv_indices, *mask)
        for name, value in zip((*self.TABLES, *self.MASK), values, strict=True):
            if not self.is_cuda_graph_enabled:
                setattr(self, f"_{name}", value)
            elif value is not None:
                buffer = getattr(self, f"_{name}")
                assert buffer is not None, "the graph was captured without a mask buffer"
                buffer[: len(value)] = value

    begin_forward = plan

    def _schedule(self, _floats, _ints, _pinned, query_starts, key_starts, key_lens, *_args):
        """The real one splits the work by the host's lengths, so they must be the device's."""
        # The chain's are not, in the rows that pad a graph.
        rows = 1 if self._custom_mask_buf is None else len(key_lens)
        assert query_starts.equal(self._qo_indptr_buf)
        assert key_starts.diff().equal(key_lens)
        assert key_starts[: rows + 1].equal(self._paged_kv_indptr_buf[: rows + 1])

    def forward(self, q, kv, causal=False, sm_scale=None, window_left=-1, **_options):
        # The plan picks the kernel, and one that was picked with no window ignores any.
        window = -1 if window_left is None or self._window_left < 0 else window_left
        buffers = (getattr(self, f"_{name}") for name in (*self.TABLES, *self.MASK))
        return flashinfer_prefill(q, *kv, *buffers, causal, window, sm_scale)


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
    out, lse = q.new_zeros(*q.shape[:2], v.shape[-1]), q.new_zeros(q.shape[:2])
    for request, length in enumerate(key_lens.tolist()):
        rows = slice(*query_starts[request : request + 2].tolist())
        assert length <= page_table.shape[1] * k.shape[1], "past the page table"
        pages = page_table[request, : -(-length // k.shape[1])].long()
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k, v))
        allowed = _by_index(rows.stop - rows.start, length, causal, window)
        out[rows], lse[rows] = _attend(q[rows], keys, values, allowed, scale, sinks)
    return out, lse.T.contiguous()


def _check_as_flash_attention(q, k_cache, v_cache, page_table, key_lens, query_starts, more):
    """The checks of `mha_fwd` in FlashAttention 3's flash_api.cpp."""
    batch, kv_heads = len(query_starts) - 1, k_cache.shape[2]
    assert q.dtype == k_cache.dtype == v_cache.dtype
    assert q.shape[1] % kv_heads == 0 and q.shape[2] == k_cache.shape[3] <= 256
    assert k_cache.shape[:3] == v_cache.shape[:3]
    assert page_table.dtype == key_lens.dtype == query_starts.dtype == torch.int32
    assert page_table.stride(1) == 1 and key_lens.is_contiguous() and query_starts.is_contiguous()
    assert len(page_table) == len(key_lens) == batch
    for name in ("k_descale", "v_descale"):
        if (scales := more.get(name)) is not None:
            assert scales.shape == (batch, kv_heads), f"{name} must have a row for each sequence"


def flash_attn_with_kvcache(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, **more):
    _check_as_flash_attention(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, more)
    tables = (page_table, cache_seqlens, cu_seqlens_q, more.get("sinks"))
    left, right = more.get("window_size", (-1, -1))
    if more.get("qv") is not None:  # Latent attention: this part of a query meets the values.
        q, k_cache = torch.cat([more["qv"], q], -1), torch.cat([v_cache, k_cache], -1)
    shape = (more["causal"] or right == 0, left, more["softmax_scale"])
    out, lse = flash_attention(q, k_cache, v_cache, *tables, *shape)
    return (out, lse) if more.get("return_softmax_lse") else out


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale, **_more):
    """Only latent attention's prefill calls it, and never in a graph."""
    queries = q.split(cu_seqlens_q.diff().tolist())
    keys, values = (x.split(cu_seqlens_k.diff().tolist()) for x in (k, v))
    return torch.cat(
        [
            _attend(q, k, v, _by_index(len(q), len(k), causal, -1), softmax_scale)[0]
            for q, k, v in zip(queries, keys, values, strict=True)
        ]
    )


def merge_states(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a, lse_b)
    return out_a * (lse_a - lse).exp()[..., None] + out_b * (lse_b - lse).exp()[..., None], lse


def _use_plain_flashinfer(module):
    module.BatchPrefillWithPagedKVCacheWrapper = PagedPrefill
    # Built at start-up and never run: prefill is paged here, and there is no plain decoding.
    module.BatchPrefillWithRaggedKVCacheWrapper = PagedPrefill
    module.BatchDecodeWithPagedKVCacheWrapper = PagedPrefill


def _use_plain_flash_attention(module):
    module.flash_attn_with_kvcache = flash_attn_with_kvcache
    module.flash_attn_varlen_func = flash_attn_varlen_func
    module.merge_state_v2_wrapper = merge_states

    def use_plain_kernels(backend, _capability):
        backend._get_scheduler_metadata = backend._get_fa_runtime_policy = None
        backend._fa_kernels = {3: (flash_attn_varlen_func, flash_attn_with_kvcache)}

    def with_scales(backend, q, k, v, layer, *args, **kwargs):
        """As with a scaled FP8 cache. The scales are 1 and nothing is rounded, so text is exact."""
        scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones(()))
        with (
            mock.patch.object(backend, "kv_cache_dtype_str", "fp8_e4m3"),
            mock.patch.multiple(layer, **scales),
        ):
            return extend(backend, q, k, v, layer, *args, **kwargs)

    extend = module.FlashAttentionBackend.forward_extend
    module.FlashAttentionBackend.forward_extend = with_scales
    # Later releases load their kernels here, after asking the device.
    module.FlashAttentionBackend._init_flash_attention_functions = use_plain_kernels
    module.current_device_index = lambda: 0
    _as_ampere(module)


def _as_ampere(module):
    module.get_device_capability = lambda *_device: (8, 6)


def _as_hopper(module):
    """FlashAttention 3 is refused for latent attention on any other card."""
    module.get_device_capability = lambda *_device: (9, 0)


os.environ.update(SGLANG_FLASHINFER_USE_PAGED="1", SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1")
edit_where_found(ATTENTION + "flashinfer_backend", r'device="cuda"', 'device="cpu"')
after_import(ATTENTION + "flashinfer_backend", _use_plain_flashinfer)
after_import(ATTENTION + "flashattention_backend", _use_plain_flash_attention)
after_import(ATTENTION + "attention_registry", _as_hopper)
