from types import SimpleNamespace

import pytest

from mixedprec.runtime import Backend, Hardware, Plan, Policy, Settings, Type, hardware, resolve

FP32, FP16, BF16 = Plan(Type.FP32), Plan(Type.FP16), Plan(Type.BF16)
BF16_OPERANDS = Plan(Type.BF16, fp32_results=True)
LARGE_FP8 = Plan(Type.FP8, small_matmul_type=Type.BF16)
TABLE = {
    Policy.DISABLED: [FP32, FP32, FP32, FP32],
    Policy.ACCURACY: [FP32, FP32, BF16_OPERANDS, BF16_OPERANDS],
    Policy.AUTO: [FP32, FP32, BF16, BF16],
    Policy.PERFORMANCE: [FP32, FP16, BF16, LARGE_FP8],
}
COLUMNS = {
    Hardware(Backend.CPU): 0,
    Hardware(Backend.CUDA, (6, 1)): 1,
    Hardware(Backend.CUDA, (7, 5)): 1,
    Hardware(Backend.CUDA, (8, 0)): 2,
    Hardware(Backend.CUDA, (8, 7)): 2,
    Hardware(Backend.TPU): 2,
    Hardware(Backend.CUDA, (8, 9)): 3,
    Hardware(Backend.CUDA, (9, 0)): 3,
    Hardware(Backend.CUDA, (12, 0)): 3,
}
every_machine = pytest.mark.parametrize(
    "machine", COLUMNS, ids=lambda machine: f"{machine.backend}{machine.compute_capability}"
)


@every_machine
@pytest.mark.parametrize("policy", Policy)
def test_every_cell(policy, machine):
    resolved = resolve(Settings(policy=policy), machine)
    assert resolved.training == resolved.inference == TABLE[policy][COLUMNS[machine]]
    assert resolved.platform == machine.backend.name.lower()


@every_machine
def test_an_explicit_type_wins_and_inference_follows(machine):
    for type in set(Type) - {Type.AUTO}:
        for policy in (None, Policy.PERFORMANCE):
            resolved = resolve(Settings(policy=policy, training_type=type), machine)
            assert resolved.training == resolved.inference == Plan(type)
        resolved = resolve(Settings(inference_type=type), machine)
        assert resolved.training == TABLE[Policy.AUTO][COLUMNS[machine]]
        assert resolved.inference_dtype == type.dtype


def test_policies_still_shape_an_explicit_type():
    cpu = Hardware(Backend.CPU)
    assert (
        resolve(Settings.of(policy="accuracy", training_type="bf16"), cpu).training == BF16_OPERANDS
    )
    assert resolve(Settings.of(policy="disabled", training_type="bf16"), cpu).training == FP32


def test_compute_capability_is_compared_as_numbers(monkeypatch):
    monkeypatch.setattr(hardware, "backend_of", lambda device: Backend.CUDA)
    assert Hardware.of(SimpleNamespace(compute_capability="10.3")) == Hardware(
        Backend.CUDA, (10, 3)
    )
