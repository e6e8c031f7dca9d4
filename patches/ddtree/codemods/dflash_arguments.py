"""Give DDTREE the argument handling of DFLASH, then set its verify width apart from the block."""

from patchkit.codemods import Tree

from .arguments import if_ddtree


def apply(tree: Tree) -> None:
    if tree.has("handle_speculative_decoding"):
        handler, args = tree.find_function("handle_speculative_decoding"), "server_args"
    else:
        handler, args = tree.find_function("ServerArgs._handle_speculative_decoding"), "self"
    # Where no name is compared, the handler asks `is_dflash()`, which holds for DDTREE.
    by_name = f'{args}.speculative_algorithm == "DFLASH"'
    if handler.count(by_name):
        handler.replace(by_name, f'{args}.speculative_algorithm in ("DFLASH", "DDTREE")')
    handler.prepend(if_ddtree(args, "args", "prepare_ddtree_args"))
    handler.append(if_ddtree(args, "args", "resolve_ddtree_args"))
