import pytest

from patchkit.errors import BadInput, Refused
from patchkit.remote.jobs.devices import list_gpus, pick_gpu
from tests.support.toy_server import fake_nvidia_smi

LISTING = """
    0, GPU-aaaa, 1200, NVIDIA RTX A6000
    Unable to determine the device handle for GPU1: 0000:41:00.0: Unknown Error
    2, GPU-cccc, 30000, NVIDIA RTX A6000
    3, GPU-dddd, 9000, NVIDIA RTX PRO 6000 Blackwell, Server Edition
    4, GPU-eeee, [N/A], NVIDIA GB10
"""


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path, LISTING))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return list_gpus()


def test_the_gpu_with_most_room_is_picked_and_a_failed_one_passed_over(gpus):
    assert [gpu.index for gpu in gpus] == ["0", "2", "3", "4"]
    assert pick_gpu(gpus, None).index == "2"


def test_cuda_visible_devices_limits_the_choice(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,GPU-dddd")
    assert pick_gpu(gpus, None).index == "3"


def test_a_full_gpu_is_used_only_by_name_or_by_a_job_that_loads_nothing(gpus):
    with pytest.raises(Refused, match="1200 MiB free"):
        pick_gpu(gpus[:1], None)
    assert pick_gpu(gpus, "0") == pick_gpu(gpus[:1], None, needs_room=False) == gpus[0]


def test_an_unknown_gpu_is_refused_with_a_list(gpus):
    with pytest.raises(BadInput, match=r"no GPU 1: .*GPU 2 \(NVIDIA RTX A6000"):
        pick_gpu(gpus, "1")
