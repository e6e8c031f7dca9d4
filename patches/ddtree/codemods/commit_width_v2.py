"""Plan a request's growth by what a step can commit, which is less than a tree's width."""

from patchkit.codemods import Function, Tree

from .names import WITH_COMMIT_WIDTH, arguments_in

WINDOW_POOL = "draft_tokens = (...).speculative_num_draft_tokens or 1"


def apply(tree: Tree) -> None:
    if tree.has("get_decode_ahead"):
        narrow(tree.find_function("get_decode_ahead"), "spec_tokens")
        narrow(tree.find_function("window_retirement"), "per_forward")
    else:
        narrow(tree.find_function("get_alloc_len_per_decode"), "spec_tokens")
        narrow(tree.find_function("DFlashDraftInputV2.prepare_for_decode"), "block_size")
    narrow(
        tree.find_function(containing=WINDOW_POOL, file="*/pool_configurator.py"), "draft_tokens"
    )
    if tree.has("mamba_lazy_spec_in_window"):
        lazy = tree.find_function("mamba_lazy_spec_in_window")
        code = "max_draft_tokens = commit_width(get_spec())"
        lazy.prepend(WITH_COMMIT_WIDTH.format(args="get_spec()", code=code))
        lazy.import_from("sglang.srt.runtime_context", "get_spec")


def narrow(function: Function, name: str) -> None:
    """Follow the assignment of the verify width to `name`."""
    args = arguments_in(function)
    code = WITH_COMMIT_WIDTH.format(args=args, code=f"{name} = commit_width({args})")
    function.insert_after(f"{name} = ...", code)
