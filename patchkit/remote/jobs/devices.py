"""Choose the cards that a launch runs on, or the CPU."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from patchkit.errors import BadInput, Refused
from patchkit.remote import nvidia_smi, processes
from patchkit.remote.errors import indent
from patchkit.remote.logs import telling_lines
from patchkit.remote.sglang.flags import cards_needed
from patchkit.remote.sglang.runtime import Runtime

ROOM_MIB = 3 * 1024  # A CUDA context, small models and their graphs.

# Its last line is "usable", or why not.
_ASK_TORCH = """
import torch
try:
    if not torch.cuda.is_available():
        if not getattr(getattr(torch, "version", None), "cuda", None):
            raise RuntimeError("it is a build without CUDA")
        torch.cuda.init()
        raise RuntimeError("torch.cuda.is_available() is False")
    print("\\nusable")
except Exception as error:
    print("\\n" + " ".join(str(error).split()))
"""


class DeviceNeeds(NamedTuple):
    """What a launch asks of the machine. A job that loads no model needs no room on a card."""

    gpu: str | None = None  # As the user wrote --gpu.
    flags: Sequence[str] = ()
    room: bool = True


class Card(NamedTuple):
    """A GPU, or a MIG instance. `id` is its name in CUDA_VISIBLE_DEVICES."""

    id: str
    uuid: str
    name: str
    free_mib: int | None  # None where memory is shared with the CPU (GB10), or not shown (MIG).

    @property
    def room(self) -> int:
        return ROOM_MIB if self.free_mib is None else self.free_mib

    def __str__(self) -> str:
        free = "" if self.free_mib is None else f", {self.free_mib} MiB free"
        return f"GPU {self.id} ({self.name}{free})"


def list_cards() -> tuple[list[Card], str | None]:
    """The working cards, and nvidia-smi's complaint if it has one."""
    table = nvidia_smi.query("index", "uuid", "memory.free", "name")
    cards = []
    for row in table.rows:
        free = int(row["memory.free"]) if row["memory.free"].isdigit() else None
        cards.append(Card(row["index"], row["uuid"], row["name"], free))
    return cards, table.error


def choose_cards(cards: list[Card], needs: DeviceNeeds) -> list[Card]:
    """The GPUs that --gpu names; else the visible ones with the most free memory."""
    count = cards_needed(needs.flags)
    if needs.gpu is not None:
        return _named_cards(cards, needs.gpu, count)
    allowed = _visible(cards)
    if len(allowed) < count:
        raise BadInput(
            f"the flags need {count} GPUs, and there are {len(allowed)}: {_listed(allowed)}",
            "lower --tp, or name the cards with --gpu.",
        )
    free = [card for card in allowed if card.room >= ROOM_MIB or not needs.room]
    if len(free) < count:
        few = "no GPU has" if count == 1 else f"fewer than {count} GPUs have"
        raise Refused(
            f"{few} {ROOM_MIB} MiB free: {_listed(allowed)}",
            "a launch could starve what runs there. Free a card, or choose it anyway with --gpu.",
        )
    names = [card.name for card in free]
    # The ranks of one server should be on one model of card.
    free.sort(key=lambda card: (names.count(card.name) < count, -card.room))
    alike = [card for card in free if card.name == free[0].name]
    return sorted((alike if len(alike) >= count else free)[:count], key=allowed.index)


def why_no_gpu(python: Path, visible: str | None = None) -> str | None:
    """Why this Python's torch cannot use a GPU, or None if it can. Raises if torch is broken."""
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    result = processes.run([str(python), "-c", _ASK_TORCH], timeout=600, cwd="/", env=env)
    if result.returncode:
        raise BadInput(
            "\n  ".join([f"{python} cannot import torch", *telling_lines(result.stderr, 1)]),
            "a launch needs SGLang's dependencies in that environment.",
        )
    answer = result.stdout.strip().rpartition("\n")[2]
    return None if answer == "usable" else answer


def runtime_of(
    python: Path, tree: Path, cache: Path, needs: DeviceNeeds, warn: Callable[[str], None]
) -> Runtime:
    """A runtime for an existing environment: on GPUs if its torch can use them, else on the CPU."""
    cards, complaint = list_cards()
    chosen = choose_cards(cards, needs) if cards and needs.gpu is not None else []
    ids = ",".join(card.id for card in chosen) or needs.gpu
    if reason := why_no_gpu(python, ids):
        if cards and not chosen and not _visible(cards):
            reason = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides every card"
        hint = "`patchkit doctor` shows its build and the driver."
        if needs.gpu is not None:
            problem = f"--gpu {needs.gpu} was given, but the torch of {python} sees no GPU"
            raise BadInput(f"{problem}: {reason}", hint)
        if cards or complaint:
            lines = [*map(str, cards), *(f"nvidia-smi: {complaint}".splitlines() * bool(complaint))]
            warn(
                f"using the CPU, since the torch of {python} cannot use the GPUs: {reason}\n"
                f"{indent([*lines, hint])}"
            )
        return Runtime(python, tree, cache)
    if not cards:  # AMD's cards, or a container without nvidia-smi.
        return Runtime(python, tree, cache, "cuda", "GPU", ids)
    chosen = chosen or choose_cards(cards, needs)
    name = " and ".join(dict.fromkeys(card.name for card in chosen))
    return Runtime(python, tree, cache, "cuda", name, ",".join(card.id for card in chosen))


def _named_cards(cards: list[Card], names: str, count: int) -> list[Card]:
    chosen = []
    for name in map(str.strip, names.split(",")):
        if (card := _find(cards, name)) is None:
            listing = f"nvidia-smi lists {_listed(cards)}"
            raise BadInput(f"there is no single GPU {name}: {listing}", "correct --gpu.")
        if card in chosen:
            raise BadInput(f"--gpu names GPU {card.id} twice", "correct --gpu.")
        chosen.append(card)
    if len(chosen) < count:
        raise BadInput(
            f"the flags need {count} GPUs, and --gpu names {len(chosen)}",
            "name them all, as in --gpu 0,1, or leave --gpu out.",
        )
    return chosen


def _visible(cards: list[Card]) -> list[Card]:
    """The cards in CUDA_VISIBLE_DEVICES. Like CUDA, stop at the first entry that names none."""
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    visible = []
    for name in allowed.split(","):
        if (card := _find(cards, name.strip())) is None:
            break
        visible.append(card)
    return list(dict.fromkeys(visible))


def _find(cards: list[Card], name: str) -> Card | None:
    """By index, UUID or its start, MIG UUID, GPU:INSTANCE, PCI bus id or serial number."""
    if not name or name.startswith("-"):
        return None
    if found := [card for card in cards if name.isdecimal() and card.id == str(int(name))]:
        return found[0]
    if name.upper().startswith("GPU-"):
        found = [card for card in cards if card.uuid.lower().startswith(name.lower())]
    elif name.upper().startswith("MIG-") or (name.count(":") == 1 and "." not in name):
        found = [
            Card(uuid, uuid, label, None)
            for uuid, (numbers, label) in nvidia_smi.mig_instances().items()
            if numbers == name or uuid.lower().startswith(name.lower())
        ]
    elif len(name) > 3:
        indices = [row["index"] for row in nvidia_smi.query("index", "name", card=name).rows]
        found = [card for card in cards if card.id in indices]
    return found[0] if len(found) == 1 else None


def _listed(cards: list[Card]) -> str:
    return "; ".join(map(str, cards)) or "no GPU"
