"""Divide SGLang's accept rate by the drafts that a step can accept, as under DFLASH."""

from patchkit.codemods import Tree

from .names import WITH_COMMIT_WIDTH, arguments_in

DRAFTS = "(...).speculative_num_draft_tokens - 1"
PER_ROUND = f"draft_per_round = {DRAFTS}"
PER_REQUEST = f"recv_obj.spec_verify_ct[i] * ({DRAFTS})"


def apply(tree: Tree) -> None:
    log = tree.find_function(containing=PER_ROUND, file="*metrics*")
    args = arguments_in(log)
    code = f"draft_per_round = commit_width({args}) - 1"
    log.insert_after(PER_ROUND, WITH_COMMIT_WIDTH.format(args=args, code=code))

    if tree.has("populate_spec_info"):
        reply = tree.find_function("populate_spec_info")
        code = "num_draft_tokens = commit_width(get_spec())"
        reply.prepend(WITH_COMMIT_WIDTH.format(args="get_spec()", code=code))
        reply.import_from("sglang.srt.runtime_context", "get_spec")
        return
    reply = tree.find_function(containing=PER_REQUEST, file="*/tokenizer_manager.py")
    args = arguments_in(reply)
    name = "all_drafts" if reply.count("all_drafts = ...") else "num_proposed_drafts"
    code = f"depth = commit_width({args}) - 1\n    {name} = recv_obj.spec_verify_ct[i] * depth"
    reply.insert_after(f"{name} = {PER_REQUEST}", WITH_COMMIT_WIDTH.format(args=args, code=code))
