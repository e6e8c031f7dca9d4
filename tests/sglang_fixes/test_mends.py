"""Mends that no server of the conformance run reaches. SGLang's own functions run on stand-ins."""

import functools
import textwrap
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from patchkit import series, wheels
from patchkit.codemods import Tree, sample_tree
from patchkit.files import inside
from tests.support.launch import CHECKOUT, run_inside, runtime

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


@functools.cache
def trees(release):
    stock = wheels.Wheel(wheels.fetch(release))
    return Tree(inside(stock)), Tree(inside(series.plan(stock, [FIXES]).tree))


def stock_and_mended(release, symbol, **names):
    for tree in trees(release):
        function = tree.find_function(symbol, file="srt/m*")
        exec(f"from __future__ import annotations\n{textwrap.dedent(function.code)}", names)
        yield names[function.node.name]


@pytest.mark.slow
@pytest.mark.parametrize(("spare", "skipped"), [([4, 5], False), ([4], True), (None, True)])
def test_tokens_that_a_grammar_drops_count_for_no_checkpoint(spare, skipped):
    def outcome(resolve):
        req = MagicMock(is_retracted=False, finished=lambda: False, skip_radix_cache_insert=False)
        req.mamba_ping_pong_track_buffer = spare
        result = SimpleNamespace(
            next_token_ids=torch.tensor([7, 8, 9, 0]),
            accept_lens=torch.tensor([3]),
            speculative_num_draft_tokens=4,
        )
        processor = MagicMock(_accept_grammar_tokens=lambda req, tokens: tokens[:1])
        assert resolve(processor, result, MagicMock(reqs=[req])) == [[7]]
        return result.num_correct_drafts_per_req_cpu, req.skip_radix_cache_insert

    stock, mended = map(outcome, stock_and_mended("0.5.14", "*._resolve_spec_v2_tokens"))
    assert (stock, mended) == (([2], False), ([0], skipped))


@pytest.mark.slow
@pytest.mark.parametrize(("spare", "skipped"), [([4, 5], False), (None, True)])
def test_a_state_past_the_stop_is_not_cached(spare, skipped):
    def outcome(handle):
        req = MagicMock(owned_kv_len=lambda: 20, skip_radix_cache_insert=False)
        req.kv.kv_committed_len, req.kv.mamba_ping_pong_track_buffer = 22, spare
        handle(MagicMock(), req, MagicMock(mamba_track_mask_cpu=None), None, 0, None)
        return req.skip_radix_cache_insert

    names = dict.fromkeys(["get_exec", "get_disagg", "get_memory"], MagicMock())
    symbol = "*._handle_finish_state_updated_req"
    versions = stock_and_mended(
        "0.5.22", symbol, BaseSpecWorker=int, release_kv_cache=MagicMock(), **names
    )
    assert list(map(outcome, versions)) == [False, skipped]


@pytest.mark.slow
def test_a_finished_request_writes_its_checkpoint_to_the_padding_slot(monkeypatch):
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *args, pin_memory, **more: tensor(*args, **more))
    batch = MagicMock(req_pool_indices=[0, 1])
    batch.reqs = [SimpleNamespace(mamba_next_track_idx=position) for position in (1, None)]
    pool = batch.req_to_token_pool
    pool.req_index_to_mamba_ping_pong_track_buffer_mapping = tensor([[3, 4], [5, 6]])
    stock, mended = stock_and_mended("0.5.14", "set_mamba_track_indices_from_reqs", torch=torch)
    with pytest.raises(TypeError):
        stock(batch)
    mended(batch)
    assert batch.mamba_track_indices.tolist() == [4, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("block", "columns"), [(16, [20, 36]), (None, [4, 4])])
def test_a_row_holds_two_blocks_past_the_context(block, columns):
    args = MagicMock(max_speculative_num_draft_tokens=block, page_size=1)
    versions = stock_and_mended("0.5.14", "get_req_to_token_extra_context_len")
    assert [extra(args) for extra in versions] == columns


RESUMED = """
from types import SimpleNamespace as Bag
import torch
from sglang.srt.sampling import penaltylib
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.fixes.penalties import restore_histories

class Batch:
    device = "cpu"

def logits(said, resumed):
    batch, kinds = Batch(), {getattr(penaltylib, f"Batched{kind}Penalizer")}
    params = SamplingParams(stop_token_ids=[0], **{setting: value})
    tokenizer = Bag(additional_stop_token_ids=None, eos_token_id=1)
    batch.reqs = [Bag(output_ids=said * resumed, sampling_params=params, tokenizer=tokenizer)]
    orchestrator = penaltylib.BatchedPenalizerOrchestrator(6, batch, kinds)
    batch.sampling_info = Bag(penalizer_orchestrator=orchestrator)
    restore_histories(batch)
    for token in said * (not resumed):
        orchestrator.cumulate_output_tokens(torch.tensor([token]))
    orchestrator.apply(result := torch.ones(1, 6))
    return result.tolist()

for kind, setting, value in [
    ("Frequency", "frequency_penalty", 0.5),
    ("Presence", "presence_penalty", 0.5),
    ("Repetition", "repetition_penalty", 2.0),
    ("MinNewTokens", "min_new_tokens", 3),
]:
    assert logits([3, 4, 3], True) == logits([3, 4, 3], False) != logits([], False), kind
"""


@pytest.mark.slow
@pytest.mark.releases
def test_each_penalizer_resumes_as_if_it_had_followed_the_request():
    run_inside(runtime("0.5.11", series=["sglang-fixes"]), "-c", RESUMED)
