"""Admit requests with min-p, which SGLang refuses under every speculative algorithm."""

from patchkit.codemods import Tree

HAS_MIN_P = "req.sampling_params.min_p > 0"


def apply(tree: Tree) -> None:
    admit = tree.find_function("Scheduler._handle_generate_request")
    admit.replace(HAS_MIN_P, f"({HAS_MIN_P} and not self.spec_algorithm.is_ddtree())")
