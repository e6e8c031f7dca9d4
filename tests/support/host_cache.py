"""A launch plugin: plain PyTorch in place of the hierarchical cache's copy kernels.

It serves `--hicache-io-backend direct --hicache-mem-layout page_first_direct`. The cache's tree,
its controller and its host pools are SGLang's own.
"""

from patchkit.remote.sglang.cpu_shim.hooks import after_import, edit_where_found

HOST_POOLS = ("sglang.srt.mem_cache.memory_pool_host", "sglang.srt.mem_cache.pool_host.*")


def _places(host_buffers, device_layers, host_slots, page_size):
    """Each device layer with its host buffer [page, layer, slot, ...] and its number there."""
    layers = len(device_layers) // len(host_buffers)  # The keys' layers, then the values'.
    pages, offsets = host_slots // page_size, host_slots % page_size
    for at, layer in enumerate(device_layers):
        yield layer, host_buffers[at // layers], pages, at % layers, offsets


def back_up(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    for layer, host, pages, number, offsets in _places(dst_ptrs, src_ptrs, dst_indices, page_size):
        host[pages, number, offsets] = layer[src_indices]


def load(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for layer, host, pages, number, offsets in _places(src_ptrs, dst_ptrs, src_indices, page_size):
        layer[dst_indices] = host[pages, layer_id + number, offsets]


def _use_plain_copies(module):
    module.transfer_kv_all_layer_direct_lf_pf = back_up
    module.transfer_kv_per_layer_direct_pf_lf = load


for pool in HOST_POOLS:
    edit_where_found(pool, r"pin_memory: bool = True", "pin_memory: bool = False")
    after_import(pool, _use_plain_copies)
