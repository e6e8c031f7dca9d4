"""Add the tree's draft and verify inputs beside DFlash's."""

from patchkit.codemods import Tree

DRAFT_INPUT = '''
@dataclass
class DDTreeDraftInput:
    """The tree drafted for one step. Node 0 is the root, and a parent precedes its children."""

    token_ids: torch.Tensor  # [bs, width]
    parents: torch.Tensor  # [bs, width]; -1 for the root and for unfilled slots.
    depths: torch.Tensor  # [bs, width]
    positions: torch.Tensor  # [bs * width]; the prefix length plus the depth.
    # None for a chain, which the backends' causal path serves.
    custom_mask: torch.Tensor | None = None
    next_token: torch.Tensor | None = None
    next_sibling: torch.Tensor | None = None
'''

VERIFY_INPUT = '''
@dataclass
class DDTreeVerifyInput(DFlashVerifyInput):
    """A drafted tree as the target's attention backends read it."""

    parents: torch.Tensor | None = None
    depths: torch.Tensor | None = None
    # Each node's first child and next sibling, for recurrent layers.
    retrieve_next_token: torch.Tensor | None = None
    retrieve_next_sibling: torch.Tensor | None = None

    @classmethod
    def prepared(
        cls, draft: DDTreeDraftInput, batch: ScheduleBatch, page_size: int
    ) -> DDTreeVerifyInput:
        """Allocate a KV slot for each node, and carry the tree's mask in place of the chain's."""
        verify_input = cls(
            draft_token=draft.token_ids.reshape(-1),
            positions=draft.positions,
            draft_token_num=draft.token_ids.shape[1],
            parents=draft.parents,
            depths=draft.depths,
            retrieve_next_token=draft.next_token,
            retrieve_next_sibling=draft.next_sibling,
        )
        verify_input.prepare_for_verify(batch, page_size, build_custom_mask=False)
        verify_input.custom_mask = draft.custom_mask
        return verify_input
'''


def apply(tree: Tree) -> None:
    inputs = tree.find_module("DFlashVerifyInput")
    inputs.append(DRAFT_INPUT)
    inputs.append(VERIFY_INPUT)
