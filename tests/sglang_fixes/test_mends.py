"""Mends whose code runs without a server."""

from types import SimpleNamespace

import pytest

from patchkit import series
from patchkit.codemods import sample_tree
from tests.support.launch import CHECKOUT

FIXES = series.find(CHECKOUT, "sglang-fixes")


def applied(codemod, sample):
    tree = sample_tree(sample)
    series.load_module(FIXES, f"codemods/{codemod}.py").apply(tree)
    return tree


DISPATCHER = """
class GDNKernelDispatcher:
    def target_verify(self, A_log, **kwargs):
        return self.verify_kernel.target_verify(A_log=A_log, **kwargs)
"""


@pytest.mark.parametrize(("links", "kernel"), [(None, "flashinfer"), ([-1, 0, 0], "triton")])
def test_only_a_tree_is_taken_off_flashinfers_recurrent_kernel(links, kernel):
    def named(name):
        return SimpleNamespace(target_verify=lambda **_: name)

    namespace = {"TritonGDNKernel": lambda: named("triton")}
    exec(applied("tree_recurrence", DISPATCHER).read("sample.py"), namespace)
    dispatcher = namespace["GDNKernelDispatcher"]()
    dispatcher.verify_kernel = named("flashinfer")
    assert dispatcher.target_verify(0, retrieve_parent_token=links) == kernel


def test_sliding_layers_without_a_window_are_refused_with_the_fix():
    config = SimpleNamespace(layer_types=["sliding_attention"], sliding_window=None)
    with pytest.raises(ValueError, match="use_sliding_window to true"):
        series.load_module(FIXES, "files/fixes/drafter_config.py").model_window(config)
