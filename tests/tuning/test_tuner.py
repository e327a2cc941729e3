import pytest

from jedic import JedicError
from jedic.mapping import Split, parse_split
from jedic.options import Options
from jedic.search.profiles import Setting, Study
from jedic.tuning.corrections import probe
from jedic.tuning.tuner import Goal, Tunable, Tuner
from tests.search.graphs import convolutions, random_network, space_of
from tests.tuning.standins import TARGET, PaperRig, Truth

DEFAULT = Setting(parse_split("gpu"), (2,), 4, 2, 2)
GRAPH = convolutions(10)


def tune(rig, goal=None, study=None, **options):
    space = space_of(GRAPH, TARGET, Options(**options))
    study = study or Study(model="", network="", target="", precision="fp16")
    tunable = Tunable(space.orders, True, "streams" not in options, "buffers" not in options)
    tuner = Tuner(space, TARGET, study, rig, goal or Goal(), tunable, lambda: None)
    return tuner.tune(DEFAULT), study


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 100))]
)
def test_tuning_ends_within_five_percent_of_the_true_optimum(seed):
    truth = Truth(GRAPH, seed, contention=0.06 * (seed % 5))
    rig = PaperRig(truth)
    best, _ = tune(rig)
    assert rig.interval(best) < 1.05 * truth.best_period()


def test_the_corrected_model_knows_each_layer_and_the_contention():
    truth = Truth(GRAPH, 0, contention=0.25)
    found = tune(PaperRig(truth))[1].corrections
    for kind in ("gpu", "dla"):
        assert found.layer_ms[kind][1:-1] == pytest.approx(truth.ms[kind][1:-1], rel=0.2)
    # The stand-in's slowdowns multiply, and the model's add up.
    assert found.contention == pytest.approx((1.25**2 - 1) / 2, abs=0.07)


def test_slow_pre_processing_gets_more_workers():
    truth = Truth(GRAPH, 1)
    rig = PaperRig(truth, pre_ms=5 * truth.best_period())
    best, _ = tune(rig)
    assert best.pre_workers >= 5
    assert rig.interval(best) < 1.05 * truth.best_period()


def test_a_limit_on_latency_holds_for_what_was_measured():
    rig = PaperRig(Truth(GRAPH, 2))
    limit = 2.5 * rig.truth.period(DEFAULT.split)
    best, _ = tune(rig, Goal(max_latency=limit), max_latency=limit)
    assert rig.interval(best) * best.buffers <= 1.005 * limit
    assert rig.interval(best) <= rig.truth.period(DEFAULT.split)


def test_tuning_for_energy_leaves_a_hungry_gpu_idle():
    rig = PaperRig(Truth(GRAPH, 3), watts=lambda setting: 200 if "gpu" in str(setting.split) else 5)
    assert tune(rig, Goal(energy=True))[0].split == parse_split("dla0+dla1")


def test_given_streams_and_buffers_are_never_changed():
    _, study = tune(PaperRig(Truth(GRAPH, 4)), streams=2, buffers=4)
    assert {(*set(t.setting.streams), t.setting.buffers) for t in study.trials} == {(2, 4)}


def test_a_run_that_is_cut_short_resumes_without_building_anything_twice():
    truth = Truth(GRAPH, 0)
    first, second, third = PaperRig(truth, runs=5), PaperRig(truth), PaperRig(truth)
    _, study = tune(first)
    best, _ = tune(second, study=study)

    assert len(first.asked) == 5
    assert not {split for split in first.asked if isinstance(split, Split)} & set(second.asked)
    assert second.interval(best) < 1.05 * truth.best_period()
    assert tune(third, study=study)[0] == best
    assert third.asked == []


def test_a_lucky_run_does_not_displace_the_default():
    class Lucky(PaperRig):
        def interval(self, setting):
            return 1.0 if setting == DEFAULT else 0.5 if self.asked.count(setting) <= 2 else 2.0

    assert tune(Lucky(Truth(GRAPH, 0)))[0] == DEFAULT


def test_a_candidate_that_does_not_build_is_left_out(caplog):
    class Fussy(PaperRig):
        def run(self, setting):
            if "dla0+dla1" in str(setting.split):
                raise JedicError("cannot build stage 1.")
            return super().run(setting)

    best, _ = tune(Fussy(Truth(GRAPH, 0)))
    assert "dla0+dla1" not in str(best.split)
    assert "is left out: cannot build stage 1" in caplog.text


@pytest.mark.parametrize("layers", [9, 60])
def test_a_probe_gives_the_dla_only_what_it_takes(layers):
    graph = random_network(4, layers)
    mapping = probe(space_of(graph, TARGET, Options()).chain, TARGET, "dla")
    ends = [-1, *(cut.layer for cut in mapping.cuts), layers - 1]
    refused = {layer.index for layer in graph.layers if layer.type == "Exp"}
    on_dla = [range(a + 1, b + 1) for s, a, b in zip(mapping.stages, ends, ends[1:]) if s.on_dla]
    assert refused
    assert 1 < len(on_dla) <= 16
    assert not refused & {layer for stage in on_dla for layer in stage}
