"""Give each token of a streamed chat chunk its own top_logprobs."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    tree.find_function("OpenAIServingChat._process_streaming_logprobs").replace(
        "self._process_logprobs_tokens(logprobs, use_token_index=False)",
        "self._process_logprobs_tokens(logprobs, use_token_index=True)",
    )
