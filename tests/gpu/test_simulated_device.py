"""The simulated GPU refuses what CUDA and NCCL refuse, or the tests on it would prove nothing."""

import pytest
import torch
import torch.distributed as dist
from support.simulated_device import SimulatedDevice


@pytest.fixture
def gpu():
    with SimulatedDevice() as gpu:
        yield gpu


def test_devices_do_not_mix(gpu):
    with pytest.raises(RuntimeError, match="one device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_a_collective_refuses_host_tensors_and_short_integers(gpu):
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(RuntimeError, match="does not support"):
        dist.broadcast(torch.ones(2, dtype=torch.int16, device="cuda"), 0)


def test_a_tensor_crosses_streams_only_after_an_event_and_record_stream(gpu):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="without waiting"):
        tensor.sum()
    torch.cuda.current_stream().wait_event(side.record_event())
    with pytest.raises(RuntimeError, match="record_stream"):
        tensor.sum()
    tensor.record_stream(torch.cuda.current_stream())
    assert tensor.sum().item() == 2


def test_only_a_copy_from_pinned_memory_does_not_block(gpu):
    target = torch.empty(4, device="cuda")
    target.copy_(torch.ones(4, pin_memory=True), non_blocking=True)
    assert (gpu.total("syncs"), gpu.total("bytes up")) == (0, 16)
    target.copy_(torch.ones(4), non_blocking=True)
    assert gpu.total("syncs") == 1
