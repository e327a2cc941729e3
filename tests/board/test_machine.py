import pytest

from jedic import InputError, JedicError, Pipeline
from jedic.board.jetson import find_board
from jedic.runtime import dla_ledger, loaders
from jedic.runtime.machine import this_target
from jedic.runtime.plugins import backend_plugins, onnxruntime_plugins
from tests.runtime.chains import OnHost, answer, chain, frame, name_of
from tests.runtime.contract import numbers


@pytest.mark.parametrize(
    ("machine", "name", "devices"),
    [
        ({"version": "8.5.2.2"}, "xavier", "gpu dla0 dla1 cpu"),
        ({"version": "8.6.2"}, "orin@8.6", "gpu dla0 dla1 cpu"),
        ({"dla_cores": 1}, "orin", "gpu dla0 cpu"),
        ({"module": "orin-nano", "dla_cores": 0}, "orin-nano-super", "gpu cpu"),
        ({"version": "10.16.2.10", "dla_cores": 2}, "orin@10.16", "gpu cpu"),
        ({"version": "11.4.1.5"}, "orin@11.4.1", "gpu dla0 dla1 cpu"),
        ({"version": "11.4.1.5", "module": "thor"}, "thor@11.4.1", "gpu cpu"),
    ],
)
def test_a_jetson_is_its_own_target(machines, machine, name, devices):
    machines.jetson(**machine)
    assert (str(this_target()), " ".join(this_target().devices)) == (name, devices)


@pytest.mark.parametrize(
    ("tensorrt", "name"), [("10.16.2.10", "gpu@10.16"), ("rtx", "rtx"), (None, "cpu")]
)
def test_the_best_back_end_decides_elsewhere(machines, tensorrt, name):
    machines.workstation(tensorrt)
    assert str(this_target()) == name


def test_rtx_is_not_chosen_for_a_gpu_that_it_cannot_serve(machines, tmp_path, caplog):
    machines.workstation("rtx").gpu.capability = (9, 0)
    assert this_target().name == "cpu"
    Pipeline(chain(tmp_path / "a", "gpu", target="rtx")).close()
    assert "reference run on ONNX Runtime (CPU), as TensorRT-RTX does not support" in caplog.text


@pytest.mark.parametrize(
    ("compatible", "target"),
    [
        ("nvidia,p3509-0000+p3668-0001\0nvidia,tegra194\0", "xavier-nx"),
        ("nvidia,p3768-0000+p3767-0001\0nvidia,p3767-0001\0nvidia,tegra234\0", "orin-nx"),
        ("nvidia,p3768-0000+p3767-0003\0nvidia,tegra234\0", "orin-nano"),
        ("nvidia,p3768-0000+p3767-0000-super\0nvidia,tegra234\0", "orin-nx-super"),
        ("nvidia,p3768-0000+p3767-0003-super\0nvidia,tegra234\0", "orin-nano-super"),
        ("nvidia,jetson-nano\0nvidia,tegra210\0", None),
        ("", "orin"),  # a container, which shows only the release
    ],
)
def test_modules_are_told_apart(machines, compatible, target):
    machines.jetson()
    machines.write("proc/device-tree/compatible", compatible)
    assert find_board().target == target


@pytest.mark.parametrize("machine", ["laptop", "workstation"])
def test_off_the_board_a_bundle_runs_as_a_reference(machines, machine, tmp_path, caplog):
    getattr(machines, machine)()
    with Pipeline(chain(tmp_path / "a", "gpu:dla0+dla1:gpu")) as pipeline:
        assert pipeline.is_reference
        assert numbers([pipeline.run(frame(4))]) == [answer(4, 3)]
    assert "reference run" in caplog.text


def test_reference_runs_warn_of_the_limit_on_loadables(machines, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(dla_ledger, "PREDICTED", dla_ledger.Ledger())
    bundle = chain(tmp_path / "a", "dla0", loadables=9)
    with Pipeline(bundle):
        assert "would refuse" not in caplog.text
        Pipeline(bundle).close()
    assert "a board would refuse this: dla0 takes 16" in caplog.text


@pytest.mark.parametrize(
    ("machine", "absent", "message"),
    [
        ({"dla_cores": 1}, [], "needs dla1"),
        ({"version": "10.16.2.10", "dla_cores": 2}, [], "needs dla0, dla1"),
        ({}, ["tensorrt"], "apt install python3-libnvinfer"),
        ({}, ["cuda.bindings.runtime"], r"cuda-bindings==12\.\*"),
        ({"version": "8.5.2.2"}, ["cuda.cudart"], r"cuda-python==11\.8\.2"),
    ],
)
def test_on_a_board_what_is_missing_is_an_error(machines, tmp_path, machine, absent, message):
    machines.jetson(**machine)
    machines.uninstall(*absent)
    with pytest.raises(JedicError, match=message):
        Pipeline(chain(tmp_path / "a", "dla0+dla1"))


def test_a_bundle_cannot_name_code_to_import(tmp_path):
    bundle = chain(tmp_path / "a", "gpu", backend=name_of(OnHost))
    with pytest.raises(InputError, match=f"--backend {name_of(OnHost)}"):
        Pipeline(bundle)


def test_an_installed_back_end_is_found_and_chosen(machines, tmp_path, monkeypatch):
    machines.workstation(None)
    (info := tmp_path / "plug-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{loaders.GROUP}]\nsums = {name_of(OnHost)}\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert this_target().name == "gpu"
    with Pipeline(chain(tmp_path / "a", "gpu", target="gpu")) as pipeline:
        assert not pipeline.is_reference
    with pytest.raises(InputError, match="Did you mean sums"):
        loaders.find_loader("summs")


@pytest.mark.parametrize("name", ["no_such_module:X", "json:loads", "json:Nothing", ":"])
def test_what_is_no_back_end_is_refused(name):
    with pytest.raises(InputError, match="back end"):
        loaders.find_loader(name)


def test_plugin_libraries_go_to_the_engine_that_they_are_for(tmp_path):
    (ours := tmp_path / "ort.so").write_bytes(b"\x7fELF\0RegisterCustomOps\0")
    (other := tmp_path / "trt.so").write_bytes(b"\x7fELF\0getCreators\0")

    assert onnxruntime_plugins([ours, other]) == [str(ours)]
    assert backend_plugins([ours, other]) == [other]
    with pytest.raises(InputError, match="does not exist"):
        backend_plugins([tmp_path / "absent.so"])
