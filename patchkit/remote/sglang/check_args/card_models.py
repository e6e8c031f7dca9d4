"""The cards that `check-args --card` can simulate."""

from __future__ import annotations

from typing import NamedTuple


class CardModel(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_mib: int  # The total that nvidia-smi reports.
    multiprocessors: int


CARD_MODELS = {
    "a6000": CardModel("NVIDIA RTX A6000", (8, 6), 49140, 84),
    "a100": CardModel("NVIDIA A100-SXM4-80GB", (8, 0), 81920, 108),
    "h100": CardModel("NVIDIA H100 80GB HBM3", (9, 0), 81559, 132),
    "h200": CardModel("NVIDIA H200", (9, 0), 143771, 132),
    "b200": CardModel("NVIDIA B200", (10, 0), 183359, 148),
    "rtx-5090": CardModel("NVIDIA GeForce RTX 5090", (12, 0), 32607, 170),
    "rtx-pro-6000": CardModel("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 97887, 188),
}
