"""Add the tree's draft and verify inputs beside DFlash's."""

from patchkit.codemods import Tree

DRAFT_INPUT = '''
@dataclass
class DDTreeDraftInput:
    """The trees drafted for one step. Node 0 is the root; parents precede children."""

    token_ids: torch.Tensor  # [bs, width]
    parents: torch.Tensor  # [bs, width]; -1 for the root and for unfilled slots.
    depths: torch.Tensor  # [bs, width]
    positions: torch.Tensor  # [bs * width]; the prefix length plus the depth.
    # None for a chain, which causal attention serves.
    custom_mask: torch.Tensor | None = None
    next_token: torch.Tensor | None = None
    next_sibling: torch.Tensor | None = None
'''

VERIFY_INPUT = '''
@dataclass
class DDTreeVerifyInput(DFlashVerifyInput):
    """DFlash's verify input, with one row for each node of each request's tree."""

    parents: torch.Tensor | None = None
    depths: torch.Tensor | None = None
    # Each node's first child and next sibling, under the names that EAGLE uses.
    retrieve_next_token: torch.Tensor | None = None
    retrieve_next_sibling: torch.Tensor | None = None

    @classmethod
    def from_draft(cls, draft: DDTreeDraftInput) -> DDTreeVerifyInput:
        return cls(
            draft_token=draft.token_ids.view(-1),
            positions=draft.positions,
            draft_token_num=draft.token_ids.shape[1],
            custom_mask=draft.custom_mask,
            parents=draft.parents,
            depths=draft.depths,
            retrieve_next_token=draft.next_token,
            retrieve_next_sibling=draft.next_sibling,
        )
'''


def apply(tree: Tree) -> None:
    inputs = tree.find_module("DFlashVerifyInput")
    inputs.append(DRAFT_INPUT)
    inputs.append(VERIFY_INPUT)
