import pytest
import torch

from forge_ray import compute_mfu
from forge_ray.metrics.data_sheets import listed_peak
from forge_ray.metrics.worker import peaks
from forge_ray.metrics.worker.peaks import device_peak


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("AMD Instinct MI300X", 1307),
        ("NVIDIA L40", None),
        ("NVIDIA A10", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_the_table_tells_cards_apart_and_guesses_none(name, tflops):
    assert listed_peak(name) == tflops


def test_an_unlisted_device_is_measured_once_without_touching_the_random_state():
    state = torch.get_rng_state()
    peak = device_peak(torch.device("cpu"), torch.float32)
    assert peak.source == "measured" and peak.tflops > 0
    assert device_peak(torch.device("cpu"), torch.float32) == peak
    assert torch.equal(state, torch.get_rng_state())


def test_the_tables_half_precision_peak_is_not_used_for_float32(monkeypatch):
    monkeypatch.setattr(peaks, "device_name", lambda _: "NVIDIA H200")
    assert device_peak(torch.device("cpu"), torch.bfloat16) == (989, "data sheet")
    assert device_peak(torch.device("cpu"), torch.float32).source == "measured"


def test_mfu_is_a_fraction():
    assert compute_mfu(50_000, 8e9, 1000) == pytest.approx(0.4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_listed_card_measures_near_its_data_sheet():
    device = torch.device("cuda", 0)
    measured = peaks._measured_tflops(device, torch.bfloat16)
    assert 0.4 < measured / device_peak(device, torch.bfloat16).tflops < 1.1


def test_a_cpus_half_precision_peak_is_at_least_that_of_float32():
    cpu = torch.device("cpu")
    assert device_peak(cpu, torch.bfloat16).tflops >= device_peak(cpu, torch.float32).tflops
