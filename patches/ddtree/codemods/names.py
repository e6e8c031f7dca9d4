"""Names that several codemods write into SGLang's code."""

from patchkit.codemods import Function

PACKAGE = "sglang.srt.speculative.ddtree"


def batch_parameter(forward: Function) -> str:
    """What `forward_batch_generation` calls its batch; 0.5.14 has another name."""
    return forward.node.args.args[1].arg
