"""Grammars and custom logit processors over a draft tree. Both need the host.

SGLang's `generate_token_bitmask` also walks a tree. It is not used because it recurses
once for each sibling, which a wide tree takes past Python's limit, and reads each token
from a tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from .grammar import active_grammars, new_masks
from .host_copy import HostCopy

if TYPE_CHECKING:
    from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject

    from .compat.names import Req
    from .kernels.tree import Tree


class HostTree:
    """A batch's trees on the host. Create it before the target's forward pass.

    The copy then ends before that pass starts, and the masks are built while it runs.
    """

    def __init__(self, tree: Tree) -> None:
        self._copy = HostCopy(torch.stack([tree.parents, tree.token_ids], dim=1))

    def read(self) -> list[list[list[int]]]:
        """For each request, its nodes' parents and its nodes' tokens."""
        return self._copy.wait().tolist()


def apply_grammars(
    logits: torch.Tensor, reqs: Sequence[Req], trees: HostTree, vocab_size: int
) -> None:
    """Mask each node's row of `logits` by its request's grammar after its own path."""
    if not (grammars := active_grammars(reqs)):
        return
    backend = next(iter(grammars.values()))
    masks = new_masks(backend, len(logits), vocab_size)
    by_request = masks.view(len(reqs), -1, masks.shape[1])
    nodes = trees.read()
    for row, grammar in grammars.items():
        parents, tokens = nodes[row]
        fill_tree_masks(grammar, parents, tokens, by_request[row])
    backend.apply_vocab_mask(logits, backend.move_vocab_mask(masks, logits.device))


def fill_tree_masks(
    grammar: BaseGrammarObject,
    parents: list[int],
    tokens: list[int],
    masks: torch.Tensor,
) -> None:
    """Fill one tree's `masks`, and leave `grammar` where it was: after the root.

    A node whose token is forbidden can never be accepted, so its subtree is skipped.
    """
    children: list[list[int]] = [[] for _ in parents]
    for node, parent in enumerate(parents):
        if parent >= 0:
            children[parent].append(node)
    words = masks.numpy()

    def visit(node: int) -> None:
        grammar.fill_vocab_mask(masks, node)
        for child in children[node]:
            word, bit = divmod(tokens[child], 32)
            if word < words.shape[1] and int(words[node, word]) >> bit & 1:
                grammar.accept_token(tokens[child])
                if not grammar.is_terminated():
                    visit(child)
                grammar.rollback(1)

    visit(0)


class Processors:
    """The custom logit processors of a batch.

    A processor may read the request's output or keep state, and neither follows a
    branch. So it is called once a step, for the root, and that request accepts no draft
    token. Later releases of SGLang do the same for a processor that cannot read drafts.
    """

    def __init__(self, reqs: Sequence[Req]) -> None:
        from sglang.srt.sampling import custom_logit_processor as library

        self._reqs = reqs
        self._processors: dict[int, Callable[..., torch.Tensor]] = {}
        self._root_only: list[int] = []
        for row, req in enumerate(reqs):
            if req.custom_logit_processor is not None:
                processor = library.CustomLogitProcessor.from_str(
                    req.custom_logit_processor
                )
                self._processors[row] = processor
                # This one is known to depend on nothing but its parameters.
                if type(processor) is not library.DisallowedTokensLogitsProcessor:
                    self._root_only.append(row)

    def prune(self, tree: Tree) -> Tree:
        """`tree` without the nodes that cannot be accepted."""
        parents = tree.parents.clone()
        for row in self._root_only:
            parents[row] = -1
        return dataclasses.replace(tree, parents=parents)

    def apply(self, logits: torch.Tensor) -> None:
        by_request = logits.unflatten(0, (len(self._reqs), -1))
        for row, processor in self._processors.items():
            rows = by_request[row, :1] if row in self._root_only else by_request[row]
            params = self._reqs[row].sampling_params.custom_params
            rows.copy_(processor(rows.clone(), [params] * len(rows)))
