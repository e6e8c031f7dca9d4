"""Verify a tree's gated-delta-net layers with Triton, whose kernel follows its links."""

from patchkit.codemods import Tree

CHOICE = """
# FlashInfer's kernel can only follow a chain.
is_chain = kwargs.get("retrieve_parent_token") is None
kernel = self.verify_kernel if is_chain else TritonGDNKernel()
"""


def apply(tree: Tree) -> None:
    verify = tree.find_function("GDNKernelDispatcher.target_verify")
    verify.prepend(CHOICE)
    verify.replace("self.verify_kernel.target_verify", "kernel.target_verify")
