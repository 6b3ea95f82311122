"""NVML and CUDA's allocator are faked, except in the tests marked gpu."""

import json
import mmap
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from forge_ray import CUDATimer, DeviceMemoryMonitor, get_memory_stats, save_allocator_snapshot
from forge_ray.profiling import sampler
from forge_ray.profiling.sampler import device_sampler
from forge_ray.storage import Folder

GIB = 2**30
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def machine(monkeypatch):
    """Four cards, of which card n uses n GiB, and a MIG slice of card 3."""
    machine = SimpleNamespace(visible=[], peak=0, energy=7.2e9, refusals=0)

    def handle(uuid):
        if uuid not in ("GPU-0", "GPU-1", "GPU-2", "GPU-3", "MIG-9"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return int(uuid[-1])

    def utilization(card):
        if card == 9:
            machine.refusals += 1
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=90)

    for name, fake in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": handle,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda _: 3,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=card * GIB),
        "nvmlDeviceGetUtilizationRates": utilization,
        "nvmlDeviceGetPowerUsage": lambda card: card * 100_000,
        "nvmlDeviceGetTemperatureV": lambda card, sensor: 60,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda card: [0x1, 0x4, 0x20, 0][card],
        "nvmlDeviceGetTotalEnergyConsumption": lambda card: machine.energy,
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    for name, fake in {
        "get_device_properties": lambda device: SimpleNamespace(
            uuid=machine.visible[device.index], total_memory=80 * GIB
        ),
        "memory_stats": lambda _: {
            "allocated_bytes.all.peak": machine.peak,
            "active_bytes.all.peak": machine.peak,
        },
        "reset_peak_memory_stats": lambda _: setattr(machine, "peak", 10 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    sampler.card.cache_clear()
    yield machine
    sampler.card.cache_clear()


@pytest.mark.parametrize("visible", [[2, 3], [1, 0]])
def test_each_rank_reads_its_own_card_under_any_mask(machine, visible):
    machine.visible = visible
    samples = [device_sampler(torch.device("cuda", index))() for index in (0, 1)]
    assert [sample["gpu/used_gb"] for sample in samples] == visible
    assert [sample["gpu/throttled"] for sample in samples] == [card == 2 for card in visible]


def test_a_counter_that_mig_refuses_is_absent_and_not_asked_again(machine):
    card = sampler.Card("9")
    card.read()
    machine.energy += 1.8e9
    assert card.read() == {
        "gpu/used_gb": 9,
        "gpu/power_w": 300,
        "gpu/temperature_c": 60,
        "gpu/throttled": 0,
        "gpu/energy_kwh": 0.5,
    }
    assert machine.refusals == 1


def test_the_monitor_gives_peaks_by_interval(machine):
    machine.visible, machine.peak = [0], 40 * GIB
    monitor = DeviceMemoryMonitor(torch.device("cuda", 0))
    readings = [monitor.read(), monitor.read()]
    assert [(each["gpu/max_active_share"], each["gpu/peak_gb"]) for each in readings] == [
        (0.5, 40),
        (0.125, 40),
    ]


def test_what_a_machine_cannot_measure_is_absent():
    assert list(get_memory_stats(torch.device("cpu"))) == ["host/rss_gb"]
    assert sampler.Card("no-such-card").read() == {}


@pytest.mark.gpu
@needs_gpu
def test_a_real_card_is_measured_timed_and_snapshotted(tmp_path):
    device = torch.device("cuda", 0)
    sample, timer = device_sampler(device), CUDATimer(device)
    with timer("fill"):
        held = torch.ones(GIB, dtype=torch.uint8, device=device)
    assert timer.read(wait=True)["fill"] > 0
    reading = sample()
    assert reading["gpu/used_gb"] >= reading["gpu/reserved_gb"] >= reading["gpu/allocated_gb"] >= 1
    snapshot = json.loads(Path(save_allocator_snapshot(Folder(tmp_path), 0)).read_text())
    assert max(segment["total_size"] for segment in snapshot["segments"]) >= len(held)


def test_host_memory_leaves_out_shared_pages():
    def growth(flags):
        before = get_memory_stats(torch.device("cpu"))["host/rss_gb"]
        with mmap.mmap(-1, 2**27, flags) as pages:
            pages[:: mmap.PAGESIZE] = bytes(2**27 // mmap.PAGESIZE)
            return get_memory_stats(torch.device("cpu"))["host/rss_gb"] - before

    assert [growth(mmap.MAP_SHARED), growth(mmap.MAP_PRIVATE)] == pytest.approx([0, 1 / 8], abs=0.04)
