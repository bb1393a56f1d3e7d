import pytest
import torch

from fieldguide import UserError
from fieldguide.acceleration.hardware import choose_device, choose_precision, get_device_name


def test_mps_is_selected_only_by_name_and_in_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert choose_device("auto").type == "cpu"
    device = choose_device("mps")
    assert (device.type, get_device_name(device)) == ("mps", "mps")
    assert choose_precision(device) == "32-true"
    with pytest.raises(UserError, match="32-true, not 'bf16'"):
        choose_precision(device, "bf16")


@pytest.mark.parametrize(
    ("name", "message"), [("mps", "no MPS"), ("cuda", "no CUDA"), ("x", "'x'")]
)
def test_an_unavailable_accelerator_is_a_user_error(name, message, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        choose_device(name)


def test_a_cpu_with_unknown_capabilities_uses_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    device = torch.device("cpu")
    assert (choose_precision(device), get_device_name(device)) == ("32-true", "cpu")
