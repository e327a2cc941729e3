"""The doubles offer nothing that the real libraries lack, and notice what they claim to."""

import inspect
import json
from enum import Enum

import pytest

from tests.doubles import cuda
from tests.doubles.gpu import Gpu, Refused, Work
from tests.doubles.tensorrt import make_tensorrt

LISTINGS = {
    "8.5.2.2": "8.6.1",
    "8.6.2": "8.6.1",
    "10.3.0": "10.3.0",
    "10.16.2.10": "10.16.1",
    "11.4.1.5": "11.4.0",
}


def public(thing):
    return {name: value for name, value in vars(thing).items() if not name.startswith("_")}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def fits(function, signatures):
    """The double may leave out optional parameters, and nothing else."""
    ours = parameters(function)
    return any(
        [each["name"] for each in signature["params"][: len(ours)]] == ours
        and all("default" in each for each in signature["params"][len(ours) :])
        for signature in signatures
    )


@pytest.mark.parametrize(("version", "listing"), LISTINGS.items())
def test_the_tensorrt_double_keeps_to_the_real_api(shared, version, listing):
    api = json.loads((shared / "reference" / "tensorrt-api" / f"{listing}.json").read_text())
    trt, _ = make_tensorrt(Gpu(), version)

    for name, value in public(trt).items():
        if inspect.isfunction(value):
            assert fits(value, api["functions"][name]), name
        elif issubclass(value, Enum):
            assert {x.name: int(x) for x in value}.items() <= api["enums"][name].items(), name
        else:
            listed = api["classes"][name]
            if listed["constructible"] and "__init__" in vars(value):
                assert fits(value.__init__, listed["members"]["__init__"]["signatures"]), name
            for member, offered in public(value).items():
                real = listed["members"][member]
                if isinstance(offered, property):
                    assert (offered.fset is not None) == real["writable"], (name, member)
                else:
                    assert fits(offered, real["signatures"]), (name, member)


def test_the_tensorrt_double_refuses_what_its_version_lacks():
    config = make_tensorrt(Gpu(), "8.5.2.2")[0].Builder(None).create_builder_config()
    with pytest.raises(AttributeError):
        config.max_aux_streams = 1
    assert not hasattr(make_tensorrt(Gpu(), "11.4.1.5")[0].BuilderFlag, "FP16")


def test_the_cuda_double_keeps_to_the_real_bindings():
    try:
        from cuda.bindings import runtime
    except ImportError:
        runtime = pytest.importorskip("cuda.cudart")

    for name, call in public(cuda.Calls).items():
        declared = getattr(runtime, name).__doc__.strip().split("\n")[0]
        words = declared[declared.index("(") + 1 : declared.index(")")].split(",")
        assert parameters(call) == [x.split(":")[0].split()[-1] for x in words if x], name
    for name, members in cuda.ENUMS.items():
        assert {key: int(getattr(getattr(runtime, name), key)) for key in members} == members
    assert {name: getattr(runtime, name) for name in cuda.CONSTANTS} == cuda.CONSTANTS


@pytest.fixture
def rig():
    gpu = Gpu()
    calls = cuda.Calls(gpu)
    streams = [calls.cudaStreamCreateWithFlags(1) for _ in range(2)]
    return gpu, calls, streams, calls.cudaMalloc(512)


def test_work_is_deferred_until_the_host_asks(rig):
    gpu, calls, (stream, _), memory = rig
    view = gpu.find(memory, 512, "")[1]
    calls.cudaMemsetAsync(memory, 7, 512, stream)
    assert view[0] != 7
    calls.cudaStreamSynchronize(stream)
    assert view[0] == 7


@pytest.mark.parametrize("order", ["record, wait", "wait, record", "record"])
def test_only_a_wait_after_its_record_orders_two_streams(rig, order):
    gpu, calls, (first, second), memory = rig
    event = calls.cudaEventCreateWithFlags(2)
    calls.cudaMemsetAsync(memory, 1, 512, first)
    for step in order.split(", "):
        if step == "record":
            calls.cudaEventRecord(event, first)
        else:
            calls.cudaStreamWaitEvent(second, event, 0)
    calls.cudaMemsetAsync(memory, 2, 512, second)
    assert ("unordered access" in gpu.take_faults()) == (order != "record, wait")


def test_a_host_write_under_queued_work_is_noticed(rig):
    gpu, calls, (stream, _), _ = rig
    block, view = gpu.operand(calls.cudaHostAlloc(16, 2), 16, "")
    gpu.enqueue(stream, Work("kernel", reads=[block]))
    view[0] = 0
    calls.cudaStreamSynchronize(stream)
    assert "changed before kernel read it" in gpu.take_faults()


@pytest.mark.parametrize(
    ("offset", "size", "fault"), [(4, 4, "misaligned"), (256, 257, "past the")]
)
def test_bad_addresses_are_noticed(rig, offset, size, fault):
    gpu, calls, (stream, _), memory = rig
    with pytest.raises(Refused):
        calls.cudaMemsetAsync(memory + offset, 0, size, stream)
    assert fault in gpu.take_faults()


def test_use_after_free_and_leaks_are_noticed(rig):
    gpu, calls, (stream, _), memory = rig
    assert sorted(gpu.leaks()) == ["Stream", "Stream", "device memory of 512 bytes"]
    calls.cudaMemsetAsync(memory, 0, 512, stream)
    calls.cudaFree(memory)
    assert "use after free" in gpu.take_faults()
    calls.cudaMemsetAsync(memory, 0, 512, stream)
    assert "use after free" in gpu.take_faults()
