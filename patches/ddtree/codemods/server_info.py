"""Show DDTree's counters in /server_info."""

from patchkit.codemods import Tree

COUNTERS = """
if {scheduler}.spec_algorithm.is_ddtree():
    {state}["ddtree"] = {scheduler}.draft_worker.ddtree_report.as_dict()
"""


def apply(tree: Tree) -> None:
    reply = "GetInternalStateReqOutput(...)"
    function = tree.find_function("*.get_internal_state", containing=reply, file="srt/managers/*")
    # The scheduler builds the reply itself, or a component that holds it does.
    scheduler = "self" if function.name.startswith("Scheduler.") else "self.scheduler"
    state = "ret" if function.count("ret = ...") else "state"
    function.insert_before(f"return {reply}", COUNTERS.format(scheduler=scheduler, state=state))
