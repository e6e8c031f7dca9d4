"""The refusals that a machine without a GPU cannot reach through SGLang's own checks."""

import re
from types import SimpleNamespace

import pytest

from tests.support.launch import CHECKOUT, RELEASES, stock_tree
from tests.support.tree_step import common

refusals, requests, config = map(common, ("refusals", "requests", "config"))
FLAGS = {feature.field: "--" + feature.field.replace("_", "-") for feature in refusals.FEATURES}


def server(recurrence="NONE", window=False, **fields):
    target = SimpleNamespace(attention_arch=SimpleNamespace(name="MHA"), attention_chunk_size=None)
    defaults = {
        "model_path": "model",
        "page_size": 1,
        "enable_deterministic_inference": False,
        "speculative_attention_mode": "prefill",
        "speculative_dflash_block_size": 16,
        "attention_backend": "triton",
        "prefill_attention_backend": None,
        "decode_attention_backend": None,
        "linear_attn_backend": "triton",
        "linear_attn_decode_backend": None,
        "mamba_scheduler_strategy": "extra_buffer",
        "mamba_track_interval": 256,
    }
    return SimpleNamespace(
        **defaults | fields,
        target_config=lambda: target,
        target_has_window=lambda: window,
        recurrence=lambda: config.Recurrence[recurrence],
    )


def request(**fields):
    return SimpleNamespace(sampling_params=SimpleNamespace(**fields), return_logprob=True)


@pytest.mark.parametrize("field", FLAGS)
def test_each_feature_is_refused_by_its_flag(field):
    with pytest.raises(ValueError, match=rf"does not serve .*\({FLAGS[field]} on\)"):
        refusals.refuse_features(SimpleNamespace(**{field: "on"}))


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"attention_backend": "trtllm_mha"}, "--attention-backend with one of"),
        (
            {"speculative_attention_mode": "decode", "decode_attention_backend": "trtllm_mha"},
            "--decode-attention-backend with one of",
        ),
        ({"window": True, "attention_backend": "fa3"}, "--attention-backend triton"),
        ({"window": True, "enable_deterministic_inference": True}, "Drop the flag"),
        (
            {"recurrence": "GATED_DELTA_NET", "linear_attn_backend": "flashinfer"},
            "--linear-attn-decode-backend triton",
        ),
        (
            {"recurrence": "GATED_DELTA_NET", "linear_attn_verify_backend": "nv_cutedsl"},
            "--linear-attn-verify-backend triton",
        ),
        ({"recurrence": "GATED_DELTA_NET", "mamba_track_interval": 8}, "-interval 16 or more"),
    ],
)
def test_a_kernel_that_cannot_follow_the_tree_is_refused_with_a_fix(fields, fix):
    with pytest.raises(ValueError, match=fix):
        refusals.refuse_target(server(**fields))


def test_only_the_backend_that_verifies_must_honour_the_mask():
    assert refusals.refuse_target(server(decode_attention_backend="trtllm_mha")) is None


@pytest.mark.parametrize("field", requests.REQUEST_FEATURES)
def test_a_request_that_cannot_be_exact_is_refused_by_its_field(field):
    assert f"without {field}" in requests.validate_ddtree_request(request(**{field: ""}), None)


def test_of_dflashs_refusals_only_that_of_log_probabilities_is_lifted():
    plain = request(regex=None, return_hidden_states=False)
    assert requests.validate_ddtree_request(plain, None) is None
    assert requests.validate_ddtree_request(plain, "no return_logprob yet") is None
    assert requests.validate_ddtree_request(plain, "no penalties") == "no penalties"
    assert "grammar" in requests.validate_ddtree_request(request(regex="a"), "no return_logprob")


def test_the_manual_lists_every_refusal():
    page = (CHECKOUT.root / "docs" / "ddtree-flags.md").read_text()
    names = [*FLAGS.values(), *requests.REQUEST_FEATURES, *refusals.TREE_BACKENDS]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.releases
def test_every_refused_field_is_one_that_some_release_has():
    fields = set()
    for srt in (stock_tree(version) / "sglang" / "srt" for version in RELEASES):
        for file in (srt / "server_args.py", *srt.glob("arg_groups/fields/*.py")):
            fields.update(re.findall(r"(?m)^    (\w+): ", file.read_text()))
    assert set(FLAGS) <= fields
