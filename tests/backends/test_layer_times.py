"""`jedic bench --layers`. A double's kernels take fixed times, so nothing here is timed."""

import json

import pytest

import jedic
from tests.doubles.machines import JETPACKS, WITH_DLA
from tests.doubles.tensorrt.placement import KERNEL_MS, LAUNCH_MS, LOADABLE_MS, REFORMAT_MS
from tests.report.pages import data_of

QUICK = "--seconds", 0, "--warm-up", 0


def bench(cli, bundle, *flags):
    return json.loads(cli("bench", bundle.path, *QUICK, "--layers", "--json", *flags).out)


@pytest.mark.parametrize("version", [*JETPACKS, "rtx"])
def test_fused_kernels_are_traced_to_the_users_layers(machines, compiled, cli, version):
    machines.workstation("rtx") if version == "rtx" else machines.jetson(version)
    found = bench(cli, compiled("gpu"))
    kernels = [(x["layers"], x["ms"], x["is_reformat"]) for x in found["kernels"]]
    fused = [[0], [1], [2], [3], [4], [5, 6]]
    assert kernels == [([], REFORMAT_MS, True), *((each, KERNEL_MS, False) for each in fused)]
    assert (found["reformats"], found["fps"] > 0) == (1, True)
    *_, conv, add = found["layers"]
    assert (conv["fused_with"], add["fused_with"]) == ([6], [5])
    assert conv["measured_ms"] + add["measured_ms"] == pytest.approx(KERNEL_MS)
    assert conv["measured_ms"] > add["measured_ms"]


@pytest.mark.parametrize("version", WITH_DLA)
def test_a_loadable_gets_the_time_that_the_profiler_bills_to_its_waiter(
    machines, compiled, cli, version
):
    machines.jetson(version)
    found = bench(cli, compiled("dla"))
    (loadable,) = (kernel for kernel in found["kernels"] if kernel["device"] == "dla0")
    assert loadable["layers"] == [*range(7)]
    assert loadable["ms"] == LAUNCH_MS + LOADABLE_MS + REFORMAT_MS
    assert found["reformats"] == len(found["kernels"]) - 1 >= 2
    assert sum(x["measured_ms"] for x in found["layers"]) == pytest.approx(loadable["ms"])


@pytest.mark.parametrize("version", WITH_DLA)
def test_every_stage_is_profiled_on_its_own_device(machines, compiled, cli, version, tmp_path):
    machines.jetson(version)
    bundle = compiled("gpu:dla0+dla1:cpu@layer1,layer3")
    found = bench(cli, bundle, "--html", "page.html")
    devices = {layer: x["device"] for x in found["kernels"] for layer in x["layers"]}
    assert [devices[layer] for layer in range(5)] == ["gpu", "gpu", "dla1", "dla1", "cpu"]
    shown = data_of(tmp_path / "page.html")["layers"][0]
    estimate = jedic.Bundle(bundle).manifest.report.layers[0].estimated_ms
    assert (shown["measured_ms"], shown["estimated_ms"]) == (KERNEL_MS, estimate)


def test_a_plan_without_details_says_how_to_get_them(machines, compiled, cli, monkeypatch):
    machines.jetson("11.4.1.5")
    with monkeypatch.context() as patch:
        patch.setattr("jedic.backends.tensorrt.engine_builder._set_resources", lambda *_: None)
        bundle = compiled("gpu")
    assert "jedic build --force" in cli("bench", bundle.path, *QUICK, "--layers").out


def test_without_tensorrt_the_times_are_said_to_be_onnx_runtimes(compiled, cli):
    bundle = compiled()
    printed = cli("bench", bundle.path, *QUICK, "--layers").out
    assert "ONNX Runtime's times here. The estimates are for orin." in printed
    assert len(printed.splitlines()) <= 24
    assert {x["index"] for x in bench(cli, bundle)["layers"]} >= {0, 1, 2, 3, 4}
