"""Let a tree be built from the logits that a DFlash2 drafter's CUDA graph computes anyway."""

import ast

import libcst as cst

from patchkit.codemods import Function, Tree

FIELD = """
# DDTree only: given a number of rows, the buffer for their logits, or None.
keep_logits = None
"""
KEEP = """
kept = keep(len(hidden)) if keep is not None else None
return torch.matmul({hidden}, weight[:num_org].T, out=kept)
"""


def apply(tree: Tree) -> None:
    project = tree.find_function("_project_candidate_logits", file="srt/*/dflash*.py")
    hidden = "h" if project.count("h = hidden.to(weight.dtype)") else "hidden.to(weight.dtype)"
    plain = f"return torch.matmul({hidden}, weight[:num_org].T)"
    project.replace_statement(plain, KEEP.format(hidden=hidden))
    project.transform(_TakeKeep())

    callee = project
    if tree.has("candidate_topk", file=project.path):
        callee = tree.find_function("candidate_topk", file=project.path)
        callee.transform(_TakeKeep())
        _pass_keep(callee, project, "keep")
    drafter = tree.find_class("DFlash2DraftModel")
    drafter.add_attribute(FIELD)
    candidates = tree.find_function("DFlash2DraftModel.compute_candidates", file=drafter.path)
    _pass_keep(candidates, callee, "self.keep_logits")


def _pass_keep(caller: Function, callee: Function, value: str) -> None:
    calls = (node for node in ast.walk(caller.node) if isinstance(node, ast.Call))
    found = [ast.unparse(call) for call in calls if ast.unparse(call.func) == callee.name]
    for call in found or [f"{callee.name}(...)"]:
        caller.add_item(call, f"keep={value}")


class _TakeKeep(cst.CSTTransformer):
    """Adds the keyword `keep`, and gives each parameter a line."""

    def leave_Parameters(
        self, original_node: cst.Parameters, updated_node: cst.Parameters
    ) -> cst.Parameters:
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        keep = cst.Param(cst.Name("keep"), None, tight, cst.Name("None"), _line_end(""))
        same = {"comma": _line_end("    "), "whitespace_after_param": cst.SimpleWhitespace("")}
        return updated_node.with_changes(
            params=[one.with_changes(**same) for one in updated_node.params],
            star_arg=cst.ParamStar(_line_end("    ")),
            kwonly_params=[*(one.with_changes(**same) for one in updated_node.kwonly_params), keep],
        )


def _line_end(indent: str) -> cst.Comma:
    space = cst.ParenthesizedWhitespace(last_line=cst.SimpleWhitespace(indent))
    return cst.Comma(whitespace_after=space)
