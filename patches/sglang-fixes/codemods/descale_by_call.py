"""Give FlashAttention's second call of a tree's verify step an FP8 scale for each node."""

from patchkit.codemods import Tree

CALL = "o_expand, softmax_lse_expand, *rest_expand = flash_attn_with_kvcache(..., k_cache={}(...))"
BY_NODE = '''
def _with_descales_by_node(attend):
    """The call on a tree's own keys has a sequence for each node, not each request."""

    def call(q, **kwargs):
        for name in ("k_descale", "v_descale"):
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name][0].expand(len(q), -1)
        return attend(q=q, **kwargs)

    return call
'''


def apply(tree: Tree) -> None:
    extend = tree.find_function("FlashAttentionBackend.forward_extend")
    calls = [CALL.format(view) for view in ("key_cache.view", "paged_view")]
    call = next(filter(extend.count, calls), calls[0])
    extend.insert_before(call, "attend = _with_descales_by_node(flash_attn_with_kvcache)")
    extend.replace("flash_attn_with_kvcache", "attend", inside=call)
    tree.module(extend.path).append(BY_NODE)
