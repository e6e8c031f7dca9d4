"""Refuse in /set_internal_state what DDTREE refuses at start-up."""

from patchkit.codemods import Tree

from .names import PACKAGE

CHECK = """
if {scheduler}.spec_algorithm.is_ddtree():
    from {package}.features import validate_ddtree_update

    if refusal := validate_ddtree_update(recv_req.server_args):
        logger.warning(refusal)
        return SetInternalStateReqOutput(updated=False{state})
"""


def apply(tree: Tree) -> None:
    reply = "SetInternalStateReqOutput(...)"
    update = tree.find_function("*.set_internal_state", containing=reply, file="srt/managers/sch*")
    # The scheduler handles the request itself, or a component that holds it does.
    scheduler = "self" if update.name.startswith("Scheduler.") else "self.scheduler"
    has_state = update.count("SetInternalStateReqOutput(..., server_args=...)")
    state = ", server_args={}" if has_state else ""
    update.prepend(CHECK.format(scheduler=scheduler, package=PACKAGE, state=state))
