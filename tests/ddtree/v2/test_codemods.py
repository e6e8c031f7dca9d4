"""Each hook for the second DFlash worker, on a few lines that have the shape of SGLang's.

In a sample, `+` marks a line that the codemod adds and `-` one that it removes.
"""

import textwrap

import pytest

from patchkit import series
from patchkit.codemods import sample_tree
from patchkit.errors import DoesNotFit
from tests.support.launch import CHECKOUT


def codemod(name):
    return series.load_module(series.find(CHECKOUT, "ddtree"), f"codemods/{name}_v2.py").apply


def check(name, marked, path="srt/sample.py", **others):
    lines = textwrap.dedent(marked).strip("\n").splitlines()
    before, after = ("".join(f"{x[1:]}\n" for x in lines if x[:1] != mark) for mark in "+-")
    beside = {f"srt/{module}.py": text for module, text in others.items()}
    tree = sample_tree({path: before, **beside})
    codemod(name)(tree)
    assert tree.read(path) == after


def test_the_tree_replaces_the_verify_input_whatever_the_batch_is_called():
    check(
        "verify_tree",
        """
         class DFlashWorkerV2:
             block_size = 8
        +
        +    verifies_trees = False  # True in DDTreeWorker.

             def forward_batch_generation(self, work):
                 idle = DFlashVerifyInput()
                 verify_input = DFlashVerifyInput(tokens)
        +        if self.verifies_trees:
        +            verify_input = self._build_ddtree_verify_input(
        +                work, verify_input, draft_logits_output
        +            )
        """,
        inputs="class DDTreeVerifyInput:\n    parents = None\n",
    )


def test_the_stock_walk_takes_the_paths_tokens_in_place_of_its_argmax():
    check(
        "accept_path",
        """
         class DFlashWorkerV2:
             def forward_batch_generation(self, batch):
                 logits_output = target_out.logits_output
        +        if self.verifies_trees:
        +            self._path_tokens = self._accept_ddtree_path(
        +                batch, verify_input, logits_output, draft_tokens
        +            )
        +            sampling_info = None  # Penalties, bias and sampling are done.

             def _next_accept_bonus_buffers(self, bs): ...
        +
        +    def _target_predict(self, logits: torch.Tensor) -> torch.Tensor:
        +        \"""The target's token at each position. A tree's walk has chosen them already.\"""
        +        return self._path_tokens if self.verifies_trees else torch.argmax(logits, dim=-1)

             def walk(self, next_token_logits):
        -        top = torch.argmax(next_token_logits, dim=-1)
        +        top = self._target_predict(next_token_logits)
                 out = self._next_accept_bonus_buffers(bs)
        """,
    )


def test_a_walk_without_an_argmax_does_not_fit():
    worker = """
        class DFlashWorkerV2:
            def forward_batch_generation(self, batch):
                logits_output = target_out.logits_output
                out = self._next_accept_bonus_buffers(bs)
        """
    with pytest.raises(DoesNotFit, match="argmax"):
        codemod("accept_path")(sample_tree(worker))


def test_the_pipeline_adjusts_the_trees_rows_before_the_path_is_accepted():
    check(
        "accept_path_pipeline",
        """
         class DFlashWorkerV2:
             def forward_batch_generation(self, batch):
                 if self.verifies_trees:
                     verify_input = self._build_ddtree_verify_input(batch, verify_input)
        +            verify, host_tree = self.acceptor.bind(verify, verify_input)
                 logits, info = verify.adjust(logits_output)
        +        if self.verifies_trees:
        +            target_predict = self._accept_ddtree_path(
        +                batch, verify_input, logits_output, draft_tokens
        +            )
                 accept = self._accept_block(target_predict=target_predict)
        """,
    )


def test_only_a_tree_gets_past_the_refusal_of_log_probabilities():
    check(
        "logprobs",
        """
         import torch
        +from sglang.srt.logprob import compute_spec_v2_logprobs

         class DFlashWorkerV2:
             def forward_batch_generation(self, b):
        -        if getattr(b, "return_logprob", False):
        +        if getattr(b, "return_logprob", False) and not self.verifies_trees:
                     raise ValueError
        +        if b.return_logprob:
        +            tokens = out_tokens.view(-1)
        +            rows = torch.arange(len(tokens), device=device)
        +            compute_spec_v2_logprobs(b, logits_output, tokens, rows, block_size - 1)
                 if new_seq_lens is None:
                     pass
        """,
        logprob="def compute_spec_v2_logprobs(): ...",
    )


def test_the_target_starts_at_the_mean_width_and_captures_no_verify_graph_itself():
    check(
        "runner",
        """
         import torch
        +from sglang.srt.speculative.ddtree.memory import at_mean_width
        +from sglang.srt.speculative.ddtree.tiers import Stage, is_tree_target

         class ModelRunner:
             model = None
        +
        +    # DDTree only: the attention backend and CUDA graphs of each tier of its schedule.
        +    ddtree_stages: tuple[Stage, ...] = ()

        +    @at_mean_width
             def init_attention_backends(self):
                 pass

        +    @at_mean_width
             def init_cuda_graphs(self, capture_decode_cuda_graph=True):
                 # warm_up(self.model)
        +        if is_tree_target(self):
        +            capture_decode_cuda_graph = False  # DDTreeWorker captures them by tier.
                 pass

             def init_decode_cuda_graph(self):
        +        if self.ddtree_stages:
        +            from sglang.srt.speculative.ddtree.stages import build_stages
        +
        +            # It clears `ddtree_stages`, and calls this method for each tier.
        +            return build_stages(self)
                 pass
        """,
    )


def test_the_pool_allocates_node_states_at_the_schedules_shape():
    check(
        "node_states",
        """
         class MambaPool:
             def __init__(self):
        +        if speculative_num_draft_tokens is not None:
        +            from sglang.srt.speculative.ddtree.memory import node_state_shape
        +
        +            speculative_num_draft_tokens, speculative_eagle_topk = node_state_shape(
        +                spec_state_size,
        +                speculative_num_draft_tokens,
        +                speculative_eagle_topk,
        +            )
                 pass
        """,
        path="srt/memory_pool.py",
    )


def test_a_pool_that_is_sized_in_another_way_does_not_fit():
    budget = {"srt/kv_cache.py": "def profile():\n    rest = self.size_states(rest)\n"}
    with pytest.raises(DoesNotFit, match="handle_max_mamba_cache"):
        codemod("state_budget")(sample_tree(budget))


def test_sglangs_sizing_of_the_state_pool_goes_through_the_schedule():
    check(
        "state_budget",
        """
         import torch
        +from sglang.srt.speculative.ddtree.memory import can_use_compact_chain, size_state_pool

         class Pools:
             def _linear_lossless_verify_enabled(self):
        +        if not can_use_compact_chain():
        +            return False
                 return True

             def _handle_max_mamba_cache(self, rest): ...

             def profile(self):
        -        rest_memory = self._handle_max_mamba_cache(rest_memory)
        +        rest_memory = size_state_pool(
        +            self._handle_max_mamba_cache,
        +            rest_memory,
        +            self.mambaish_config,
        +            self._calculate_mamba_ratio(),
        +            compact_chain=self._linear_lossless_verify_enabled(),
        +        )
        """,
        path="srt/kv_cache.py",
    )


def test_the_drafters_head_writes_its_logits_where_a_tree_can_read_them():
    check(
        "draft_logits",
        """
         class _DflashDraftSampler:
             "The head."
        +
        +    # DDTree only: [rows, padded vocabulary shard]. Batches that fit keep logits here.
        +    kept_logits: Optional[torch.Tensor] = None

             def __call__(self, hs):
        -        logits = torch.matmul(hs, self.weight[: self.num_org].T)
        +        kept = None
        +        if self.kept_logits is not None and len(hs) <= len(self.kept_logits):
        +            kept = self.kept_logits[: len(hs), : self.num_org]
        +        logits = torch.matmul(hs, self.weight[: self.num_org].T, out=kept)
        """,
        path="srt/dflash_worker_v2.py",
    )


def test_dflash2s_head_writes_its_logits_where_a_tree_can_read_them():
    tree = sample_tree(
        {
            "srt/models/dflash.py": """
                def _project_candidate_logits(hidden, lm_head, num_org):
                    return torch.matmul(hidden.to(weight.dtype), weight[:num_org].T)
                """,
            "srt/layers/embedding.py": """
                from typing import TYPE_CHECKING, Optional

                class VocabParallelEmbedding:
                    def forward(self): ...
                """,
        }
    )
    codemod("pair_logits")(tree)
    assert "weight[:num_org].T, out=kept)" in tree.read("srt/models/dflash.py")
    head = tree.read("srt/layers/embedding.py")
    assert "from typing import TYPE_CHECKING, Callable, Optional" in head
    assert "draft_logits_buffer:" in head
