"""Which batches take DFLASH's own step where it has its sampling kernel, as only a GPU does."""

import sys
from types import SimpleNamespace

import pytest

from tests.support.tree_step import common, compat


@pytest.fixture
def acceptor_on(monkeypatch):
    stand_ins = {
        "sglang.srt.speculative.dflash_utils": SimpleNamespace(
            is_dflash_sampling_verify_available=lambda: True
        ),
        f"{common('compat').__name__}.sampling_info": SimpleNamespace(sampling_of=None),
    }
    for name, module in stand_ins.items():
        monkeypatch.setitem(sys.modules, name, module)
    runner = SimpleNamespace(
        req_to_token_pool=SimpleNamespace(req_to_token=[0]),
        model_config=SimpleNamespace(vocab_size=8),
        device="cpu",
    )
    acceptor = compat("acceptor", "own_penalties").Acceptor
    return lambda ranks: acceptor(runner, SimpleNamespace(world_size=ranks))


@pytest.mark.parametrize(
    ("ranks", "settings", "stock"),
    [
        (1, {}, True),
        (1, {"need_top_p_sampling": True}, True),
        (1, {"need_top_p_sampling": True, "need_top_k_sampling": True}, False),
        (1, {"need_min_p_sampling": True}, False),
        (1, {"sampling_seed": [7]}, False),
        (2, {"is_all_greedy": True}, True),
        (2, {}, False),  # Each rank would draw alone.
    ],
)
def test_dflash_samples_only_where_it_is_exact(acceptor_on, ranks, settings, stock):
    needs = ("need_min_p_sampling", "need_top_k_sampling", "need_top_p_sampling")
    plain = dict.fromkeys((*needs, "is_all_greedy", "has_custom_logit_processor"), False)
    info = SimpleNamespace(**plain | {"logit_bias": None, "sampling_seed": None} | settings)
    batch = SimpleNamespace(sampling_info=info, return_logprob=False, has_grammar=False, reqs=[])
    assert acceptor_on(ranks).stock_is_exact(batch) is stock
