"""Give DDTREE's drafter the backend that DFLASH's gets beside a Nemotron-H model."""

from patchkit.codemods import Tree

NAMES = '("EAGLE", "NEXTN", "DFLASH", "DSPARK")'


def apply(tree: Tree) -> None:
    overrides = tree.find_function("_nemotron_h_overrides")
    # One more name would not fit on the line of the test.
    overrides.replace(NAMES, "drafting")
    overrides.insert_before(
        "if ... and speculative_algorithm in drafting: ...", f"drafting = {NAMES}"
    )
    overrides.add_item(NAMES, '"DDTREE"')
