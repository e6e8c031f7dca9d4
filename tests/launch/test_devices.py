import pytest

from patchkit.errors import BadInput, Refused
from patchkit.remote.jobs.devices import DeviceNeeds, choose_cards, list_cards
from tests.support import small

# It answers as the real one does, with the sentence that a failed card leaves among the rows.
NVIDIA_SMI = """\
#!/bin/sh
case "$*" in
--list-gpus) cat <<END
GPU 5: NVIDIA A100-SXM4-40GB (UUID: GPU-ffff-1)
  MIG 3g.20gb     Device  0: (UUID: MIG-c6d4f1ef-42e4)
  MIG 3g.20gb     Device  1: (UUID: MIG-cba663e8-9bed)
END
;;
*--id=0000:42:00.0 | *--id=1322421012345) echo "2, NVIDIA RTX A6000" ;;
*--id=*) echo "No devices were found"; exit 6 ;;
*) cat <<END
0, GPU-aaaa-1, 1200, NVIDIA RTX A6000
Unable to determine the device handle for GPU1: 0000:41:00.0: Unknown Error
2, GPU-cccc-1, 30000, NVIDIA RTX A6000
3, GPU-dddd-1, 90000, NVIDIA RTX PRO 6000 Blackwell, Server Edition
4, GPU-eeee-1, [N/A], NVIDIA GB10
6, GPU-cccc-2, 20000, NVIDIA RTX A6000
END
esac
"""


@pytest.fixture
def choose(tmp_path, monkeypatch):
    (small.write(tmp_path, {"nvidia-smi": NVIDIA_SMI}) / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def choose(flags="", gpu=None, visible=None, room=True):
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        chosen = choose_cards(list_cards()[0], DeviceNeeds(gpu, flags.split(), room))
        return ",".join(card.id for card in chosen)

    return choose


def test_a_failed_card_is_passed_over_and_a_comma_stays_in_a_name(choose):
    cards, complaint = list_cards()
    assert [card.id for card in cards] == ["0", "2", "3", "4", "6"]
    assert cards[2].name.endswith("Blackwell, Server Edition")
    assert "Unknown Error" in complaint


@pytest.mark.parametrize(
    ("flags", "cards"),
    [
        ("", "3"),
        ("--tp 2", "2,6"),  # Two of a kind, though another card has more room.
        ("--tensor-parallel-size=2 --dp-size 2 --enable-dp-attention", "2,6"),
        ("--tp-size 2 --pp-size 2", "2,3,4,6"),
    ],
)
def test_a_launch_takes_as_many_of_the_emptiest_cards_as_its_flags_need(choose, flags, cards):
    assert choose(flags) == cards


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("2", "2"),
        ("GPU-cccc-2", "6"),
        ("GPU-dd", "3"),
        ("4", "4"),
        ("MIG-cba663e8-9bed", "MIG-cba663e8-9bed"),
        ("5:0", "MIG-c6d4f1ef-42e4"),
        ("0000:42:00.0", "2"),
        ("1322421012345", "2"),
    ],
)
def test_a_card_may_be_named_in_any_form(choose, name, card):
    assert choose(gpu=name) == choose(visible=name) == card


def test_named_cards_keep_their_order_and_the_variable_ends_at_an_unknown_one(choose):
    assert choose("--tp 2", gpu="6, GPU-aaaa") == "6,0"
    assert choose(visible="2,-1,3") == "2"


def test_a_full_card_is_used_only_by_name_or_by_a_job_that_loads_nothing(choose):
    with pytest.raises(Refused, match="1200 MiB free"):
        choose("--tp 2", visible="0,2")
    assert choose(gpu="0") == choose(visible="0", room=False) == "0"


@pytest.mark.parametrize(
    ("flags", "gpu", "says"),
    [
        ("", "1", r"no single GPU 1: .*GPU 2 \(NVIDIA RTX A6000"),
        ("", "GPU-cccc", "no single GPU"),
        ("", "0000:99:00.0", "no single GPU"),
        ("", "2,GPU-cccc-1", "twice"),
        ("--tp 2", "2", "need 2 GPUs, and --gpu names 1"),
        ("--tp 8", None, "need 8 GPUs, and there are 5"),
        ("--tp two", None, "not a number"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(choose, flags, gpu, says):
    with pytest.raises(BadInput, match=says):
        choose(flags, gpu)
