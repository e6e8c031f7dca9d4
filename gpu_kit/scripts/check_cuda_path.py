"""Try what only SGLang's CUDA path does: `check_cuda_path.py TREE DEVICE MODELS FLAG...`.

It imports the servers' modules, compares the stand-ins for `sglang-kernel` with PyTorch code, and
hands SGLang the flags of stage 3. On a CPU, torch is told that it has an H100.
"""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

MODULES = (
    *("entrypoints.http_server", "managers.scheduler", "constrained.xgrammar_backend"),
    *("models.qwen3", "models.qwen3_5", "models.dflash", "multimodal.processors.qwen_vl"),
    *("speculative.dflash_worker", "speculative.ddtree.worker"),
    *("layers.attention.triton_backend", "layers.attention.flashinfer_backend"),
    "layers.attention.flashattention_backend",
    *("layers.attention.hybrid_linear_attn_backend", "layers.attention.linear.gdn_backend"),
    *("layers.attention.linear.kda_backend", "layers.attention.linear.lightning_backend"),
)


def pretend_to_have_a_card() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("torchvision")  # It imports parts of torch that must see the truth.
    memory = 80 * 2**30
    card = SimpleNamespace(
        name="NVIDIA H100", major=9, minor=0, total_memory=memory, multi_processor_count=132
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "get_device_properties": card,
        "mem_get_info": (memory, memory),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)


def check_norms(device: str) -> None:
    from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

    # Triton's interpreter does not round to bfloat16 as a GPU does.
    dtype, error = (torch.bfloat16, 3e-2) if device == "cuda" else (torch.float32, 1e-5)
    for kind in (RMSNorm, GemmaRMSNorm):
        for size in (128, 5120):
            norm = kind(size).to(device, dtype)
            norm.weight.data.normal_()
            x, residual = torch.randn(2, 3, size, device=device, dtype=dtype)
            for inputs in ([x], [x, residual]):
                got = norm.forward_cuda(*(each.clone() for each in inputs))
                wanted = norm.forward_native(*inputs)
                torch.testing.assert_close(got, wanted, rtol=error, atol=error)


def check_sampling(device: str) -> None:
    """Through DFLASH's own caller: the first token that comes must follow the target."""
    from sglang.srt.speculative.dflash_utils import compute_dflash_sampling_accept_len_and_bonus

    batch, block = 20_000, 3
    with torch.device(device):
        logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log().repeat(batch * block, 1)
        drafts = torch.ones(batch, block, dtype=torch.int64)
        sampling = SimpleNamespace(
            temperatures=torch.ones(batch, 1),
            top_ks=torch.full((batch,), 4),
            top_ps=torch.full((batch,), 0.8),
            need_top_k_sampling=True,
            need_top_p_sampling=True,
        )
    accepted, bonus = compute_dflash_sampling_accept_len_and_bonus(
        candidates=drafts,
        next_token_logits=logits,
        sampling_info=sampling,
        threshold_single=1.0,
        threshold_acc=1.0,
        use_sparse_topk=False,
    )
    shares = drafts[:, 1].where(accepted > 0, bonus).bincount(minlength=5).cpu() / batch
    wanted = torch.tensor([0.4, 0.3, 0.15, 0, 0]) / 0.85
    torch.testing.assert_close(shares, wanted, rtol=0, atol=0.015)


def check_flash_attention(device: str) -> None:
    """Two requests in scattered pages, against PyTorch's attention: whole, and in two parts."""
    from sgl_kernel import merge_state_v2
    from sglang.jit_kernel.flash_attention import flash_attn_with_kvcache

    with torch.device(device):
        q, (k, v) = torch.randn(5, 4, 128), torch.randn(2, 40, 2, 2, 128)
        pages = torch.randperm(40).view(2, 20).int()
        lengths, starts = torch.tensor([37, 9]).int(), torch.tensor([0, 3, 5]).int()
        behind = [torch.arange(n - m, n)[:, None] - torch.arange(n) for n, m in ((37, 3), (9, 2))]

    def attend(pages: torch.Tensor, lengths: torch.Tensor, **options: Any) -> Any:
        out, log_masses = flash_attn_with_kvcache(
            q, k, v, page_table=pages, cache_seqlens=lengths, cu_seqlens_q=starts, max_seqlen_q=3,
            softmax_scale=128**-0.5, return_softmax_lse=True, **options,
        )  # fmt: skip
        return out, log_masses.T

    parts = *attend(pages, lengths * 0 + 4), *attend(pages[:, 2:], lengths - 4)
    for got, nearest, farthest in (
        (merge_state_v2(*parts)[0], -99, 99),
        (attend(pages, lengths, causal=True)[0], 0, 99),
        (attend(pages, lengths, window_size=(5, 1))[0], -1, 5),
    ):
        for rows, table, apart in zip((slice(3), slice(3, 5)), pages, behind, strict=True):
            cached = (each[table].flatten(0, 1)[: apart.shape[1]] for each in (k, v))
            wanted = torch.nn.functional.scaled_dot_product_attention(
                *(each.transpose(0, 1).double() for each in (q[rows], *cached)),
                attn_mask=(nearest <= apart) & (apart <= farthest),
                enable_gqa=True,
            )
            torch.testing.assert_close(got[rows], wanted.transpose(0, 1).float(), rtol=0, atol=1e-4)


def check_flags(models: Path, flags: list[str]) -> None:
    from sglang.srt.server_args import prepare_server_args

    for algorithm in ("DFLASH", "DDTREE"):
        words = ["--model-path", str(models / "target"), "--skip-tokenizer-init", *flags]
        words += ["--speculative-algorithm", algorithm, "--disable-radix-cache"]
        words += ["--speculative-draft-model-path", str(models / "draft")]
        prepare_server_args(words).check_server_args()


def main() -> None:
    tree, device, models, *flags = sys.argv[1:]
    sys.path.insert(0, tree)
    if device == "cpu":
        pretend_to_have_a_card()
    torch.manual_seed(0)
    for module in MODULES:
        importlib.import_module(f"sglang.srt.{module}")
    check_norms(device)
    check_sampling(device)
    if torch.cuda.get_device_capability()[0] in (8, 9):  # SGLang refuses fa3 on any other.
        check_flash_attention(device)
    for folder in Path(models).iterdir():
        check_flags(folder, flags)
    print(
        f"{len(MODULES)} modules import for CUDA, the stand-ins agree with PyTorch code, "
        "and SGLang accepts the flags of the timed servers"
    )


if __name__ == "__main__":
    main()
