"""Verify a tree's gated-delta-net layers with Triton, whose kernel follows its links."""

import libcst as cst

from patchkit.codemods import Tree

from .editing import edit_call

CHOICE = """
# FlashInfer's kernel can only follow a chain.
is_chain = kwargs.get("retrieve_parent_token") is None
kernel = self.verify_kernel if is_chain else TritonGDNKernel()
"""


def apply(tree: Tree) -> None:
    verify = tree.find_function("GDNKernelDispatcher.target_verify")
    verify.prepend(CHOICE)
    chosen = cst.parse_expression("kernel.target_verify")
    stock = "self.verify_kernel.target_verify"
    edit_call(tree, verify, stock, lambda call: call.with_changes(func=chosen), keyword="A_log")
