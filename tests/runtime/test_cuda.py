"""The CUDA driver on the simulated GPU. The `machines` fixture checks for faults and leaks."""

import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from jedic import InputError, JedicError, Pipeline
from jedic.runtime.cuda import api
from tests.doubles.kernels import OnSimulatedGpu
from tests.doubles.machines import eventually
from tests.runtime.chains import answer, chain, frame, last, name_of
from tests.runtime.contract import numbers


@pytest.fixture
def gpu(request, machines, monkeypatch):
    gpu = getattr(machines, getattr(request, "param", "jetson"))().gpu
    monkeypatch.setattr(OnSimulatedGpu, "gpu", gpu)
    return gpu


@pytest.fixture
def opened(gpu, tmp_path):
    names = count()

    def open_chain(split="gpu:dla0+dla1:gpu", loadables=1, **options):
        bundle = chain(tmp_path / f"{next(names)}.jedic", split, loadables=loadables)
        return Pipeline(bundle, backend=name_of(OnSimulatedGpu), **options)

    return open_chain


@pytest.mark.parametrize(("gpu", "copies"), [("jetson", 0), ("workstation", 3)], indirect=["gpu"])
def test_only_a_discrete_gpu_copies_inputs_and_outputs(opened, gpu, copies):
    with opened("gpu:gpu:gpu") as pipeline:
        assert numbers(pipeline.map(map(frame, range(10)))) == [answer(n, 3) for n in range(10)]

    assert gpu.counts["copy"] == 10 * copies
    assert gpu.counts["cudaGraphLaunch"] == 10 * 3


def test_streams_have_no_threads(opened):
    before = threading.active_count()
    with opened("gpu:dla0+dla1:gpu:gpu", buffers=2) as pipeline:
        pipeline.run(frame(0))
        assert threading.active_count() - before <= 3  # one for each buffer, and one that watches


def test_frames_allocate_nothing(opened, gpu):
    with opened(device_outputs=True) as pipeline:
        pipeline.run(frame(0))
        before = gpu.counts.copy()
        for number in range(20):
            pipeline.run(frame(number))

    new = gpu.counts - before
    assert not [call for call in new if "Alloc" in call or "Malloc" in call or "Create" in call]


def test_a_stalled_stage_is_named_and_freed_once_it_ends(opened, gpu, monkeypatch):
    monkeypatch.setattr("jedic.runtime.front_end.STALLED_TIMEOUT", 0.01)
    with opened(timeout=0.5) as pipeline:
        gpu.stalled, before = "stage 1", gpu.counts["stage 2"]
        with pytest.raises(JedicError, match="stage 1 has stalled"):
            pipeline.run(frame(0))

    assert gpu.counts["stage 2"] == before + 1  # queued behind it: the host waits for no stage
    assert gpu.counts["cudaFree"] == 0  # the device may still be using it
    gpu.stalled = None
    eventually(lambda: not gpu.handles)


def test_a_stall_while_opening_does_not_hang(opened, gpu, monkeypatch):
    monkeypatch.setattr("jedic.runtime.front_end.STALLED_TIMEOUT", 0.01)
    gpu.stalled = "stage 2"
    with pytest.raises(JedicError, match="stage 2 has stalled"):
        opened(timeout=0.5)
    gpu.stalled = None
    eventually(lambda: not gpu.handles)


@pytest.mark.parametrize("split", ["gpu:dla0+dla1:gpu", "gpu:gpu:cpu"])
def test_a_fault_on_the_device_gives_one_error(opened, gpu, split):
    with opened(split) as pipeline:
        gpu.crashing = "stage 1"
        with pytest.raises(JedicError, match="cudaErrorLaunchFailure"):
            list(pipeline.map(map(frame, count())))


@pytest.mark.parametrize("gpu", ["workstation"], indirect=True)
@pytest.mark.parametrize(
    "call", ["cudaMalloc", "cudaHostAlloc", "cudaStreamCreateWithFlags", "cudaEventCreateWithFlags"]
)
def test_running_out_of_memory_at_any_point_frees_everything(opened, gpu, call):
    opened(buffers=2).close()
    for after in range(gpu.counts[call]):
        gpu.fail(call, "cudaErrorMemoryAllocation", after)
        with pytest.raises(JedicError, match=r"out of memory[\s\S]*fewer buffers"):
            opened(buffers=2)
        assert [leak for leak in gpu.leaks() if "pinned" not in leak] == []


def test_a_view_of_a_slot_stays_readable_after_closing(opened):
    def pre(number, inputs):
        inputs["t0"][...] = number

    with opened() as pipeline:
        (view,) = pipeline.process([3], pre, lambda _, outputs: last(outputs))

    assert any("mapped" in leak for leak in OnSimulatedGpu.gpu.leaks())
    np.testing.assert_array_equal(view, answer(frame(3), 3))


@pytest.mark.parametrize("change", [{"strides": (32, 8)}, {"typestr": "<f2"}])
def test_a_device_input_is_never_reinterpreted(opened, change):
    with opened(device_outputs=True) as pipeline:
        array = last(pipeline.run(frame(0)))
        interface = {**array.__cuda_array_interface__, **change}
        with pytest.raises(InputError, match="contiguous and exactly float32"):
            pipeline.run(types.SimpleNamespace(__cuda_array_interface__=interface))


def test_pipelines_share_the_limit_on_loadables(opened, caplog):
    caplog.set_level("INFO", "jedic")
    with opened("dla0", loadables=5), opened("dla0+dla1", loadables=2):  # 2 x 5 + 2 on dla0
        with opened("dla0", loadables=3) as third:
            assert "one stream a core" in caplog.text
            assert numbers([third.run(frame(1))]) == [3]
            with pytest.raises(InputError, match="needs 2, and other open pipelines hold 15"):
                opened("dla0", loadables=2)
            opened("dla1", loadables=7).close()
        opened("dla0", loadables=2).close()


@pytest.fixture
def held_up(opened, gpu):
    """A pipeline whose device does nothing until the test lets it, and a sign that it waits."""
    with opened() as pipeline:
        gpu.stalled, before = "stage 1", gpu.counts["cudaStreamSynchronize"]
        yield pipeline, lambda: gpu.counts["cudaStreamSynchronize"] > before
        gpu.stalled = None


def test_the_host_sleeps_while_it_waits(held_up, gpu):
    (pipeline, is_waiting), before = held_up, gpu.counts["cudaEventQuery"]
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(pipeline.run, frame(1))
        eventually(is_waiting)
        time.sleep(0.05)  # enough for a hundred polls
        gpu.stalled = None

    assert numbers([result.result()]) == [answer(1, 3)]
    assert gpu.counts["cudaEventQuery"] == before
    assert gpu.counts["spin"] == 0


def test_ctrl_c_ends_a_wait(held_up):
    pipeline, is_waiting = held_up

    def interrupt():
        eventually(is_waiting)
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt), pipeline.run(frame(0))


def test_the_applications_own_way_of_waiting_is_kept(opened, gpu):
    gpu.flags = spin = 9
    opened().close()
    assert gpu.flags == spin


@pytest.mark.parametrize(
    ("python", "package"), [((3, 8), "cuda-python==11.8.2"), ((3, 9), "cuda-bindings")]
)
def test_the_bindings_to_install_exist_for_this_python(machines, monkeypatch, python, package):
    machines.laptop()
    monkeypatch.setattr(api, "sys", types.SimpleNamespace(version_info=python))
    assert api.bindings_command() == f"pip install {package}"
