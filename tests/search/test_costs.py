import numpy as np
import pytest

from jedic.mapping import Assignment
from jedic.passes.int8.scheme import rounded_tensors
from jedic.search.costs import CostModel, Edges, InFlight
from jedic.search.operations import count_work, steps_of
from jedic.search.profiles import Corrections
from jedic.targets import TARGETS
from tools.networks import Net, resnet50

XAVIER, ORIN = CostModel(TARGETS["xavier"]), CostModel(TARGETS["orin"])
NO_EDGES = Edges(0, 0, 1)


def work_of(graph, kind, precision="fp16"):
    return count_work(steps_of(graph.nodes, precision, ()), kind)


def one_convolution(activation, channels=64):
    net = Net("one", (1, channels, 16, 16), activation)
    return net.finish(net.conv(net.input, 64, 3))


def test_every_board_has_rates_of_its_own():
    boards = [target for target in TARGETS.values() if target.jetson]
    assert len({board.peaks for board in boards} - {TARGETS["gpu"].peaks}) == len(boards)


@pytest.mark.parametrize(
    ("activation", "kind", "kernels"),
    [
        ("Relu", "gpu", 1),
        ("Relu", "dla", 1),
        ("LeakyRelu", "gpu", 2),
        ("LeakyRelu", "dla", 2),
        ("SiLU", "gpu", 2),
        ("SiLU", "dla", 3),
    ],
)
def test_activations_are_fused_as_each_device_fuses_them(activation, kind, kernels):
    assert work_of(one_convolution(activation), kind).kernels.sum() == kernels


def test_traffic_is_input_output_and_weights_in_the_stages_precision():
    count = 2 * 64 * 16 * 16 + 64 * 64 * 9 + 64
    for precision, size in (("int8", 1), ("fp16", 2), ("fp32", 4)):
        assert work_of(one_convolution("Relu"), "gpu", precision).traffic.sum() == count * size


def test_few_channels_leave_the_dlas_multipliers_idle():
    narrow, wide = (work_of(one_convolution("Relu", n), "dla").macs.sum() for n in (16, 64))
    assert narrow == wide == 64 * 16 * 16 * 64 * 9


def test_a_concat_copies_only_what_is_already_part_of_another():
    net = Net("dense", (1, 8, 4, 4))
    first = net.join(net.conv(net.input, 8), net.conv(net.input, 8))
    graph = net.finish(net.join(first, net.conv(first, 8)))
    traffic = work_of(graph, "gpu").traffic[[node.op == "Concat" for node in graph.nodes]]
    assert traffic.tolist() == [0, 2 * 2 * 16 * 4 * 4]


def test_the_dla_runs_a_pass_for_each_tensor_that_the_int8_simulation_rounds():
    graph = resnet50((1, 3, 32, 32))
    rounded = set(rounded_tensors(graph, lambda node: "dla")) - {"input"}
    assert work_of(graph, "dla", "int8").kernels.sum() == len(rounded)
    assert work_of(graph, "gpu", "int8").kernels.sum() == len(rounded) - 16  # the residual sums


def attention(tokens):
    net = Net("attention", (1, tokens, 64))
    keys = net.op("Transpose", net.input, perm=[0, 2, 1])
    scores = net.op("Mul", net.op("MatMul", net.input, keys), 0.125)
    return net.finish(net.op("MatMul", net.op("Softmax", scores), net.input))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_attention_is_one_fp16_kernel_whose_scores_never_reach_memory(precision):
    work = work_of(attention(1024), "gpu", precision)
    assert work.kernels[1:].sum() == 1
    assert work.traffic[1:].sum() == 4 * 1024 * 64 * 2
    assert set(work.precisions[work.macs > 0]) == {"fp16"}


def test_attention_in_fp32_writes_its_scores():
    assert work_of(attention(1024), "gpu", "fp32").traffic.sum() > 4 * 1024**2 * 4


@pytest.mark.parametrize("kind", ["gpu", "dla"])
def test_a_wide_depthwise_convolution_is_bound_by_its_arithmetic(kind):
    def ms(size):
        net = Net("depthwise", (1, 512, 64, 64))
        graph = net.finish(net.conv(net.input, 512, size, depthwise=True))
        return ORIN.step_ms(work_of(graph, kind, "int8"), kind, "int8").sum()

    assert ms(9) > 4 * ms(3)


def test_choosing_rows_costs_what_is_chosen_and_not_the_table():
    net = Net("best", (1, 8400, 80))
    with net.graph.append("TopK") as new:
        best = new.op("ReduceMax", net.input, axes=[2])
        _, rows = new.ops("TopK", 2, best, np.array([100]), axis=1)
    rows = net.op("Expand", rows, np.array([1, 100, 80]))
    graph = net.finish(net.op("GatherElements", net.input, rows, axis=1))
    work = work_of(graph, "gpu")
    assert work.kernels.tolist() == [1, 4, 0, 1]
    assert work.traffic[2:].tolist() == [0, 2 * 100 * 80 * 2]


def test_shrinking_a_frame_reads_four_pixels_for_each_that_it_writes():
    net = Net("shrink", (1, 3, 1024, 1024))
    graph = net.finish(net.op("Resize", net.input, None, [1.0, 1.0, 0.125, 0.125], mode="linear"))
    assert work_of(graph, "gpu").traffic.sum() == 5 * 3 * 128 * 128 * 2


def won_back(model, size):
    net = Net("one", (1, 64, size, size))
    work = work_of(net.finish(net.conv(net.input, 64, 3)), "gpu")
    return model.overlap_ms(work, "gpu", "fp16").sum() / model.step_ms(work, "gpu", "fp16").sum()


def test_a_second_stream_helps_small_kernels_and_not_large_ones():
    assert won_back(ORIN, 8) > 0.4
    assert won_back(ORIN, 512) < 0.01


def test_a_measured_overlap_is_a_share_of_the_whole_time():
    model = ORIN.corrected(Corrections(overlap=0.25), "fp16")
    assert [won_back(model, 8), won_back(model, 512)] == pytest.approx([0.25, 0.25])


def test_a_duplicated_stage_halves_each_load_but_not_the_latency():
    stage = Assignment(("dla0", "dla1"), precision="fp16", streams=4)
    cost = XAVIER.stage_cost(stage, {"dla": 10.0}, NO_EDGES, {"dla": 0.0})
    assert cost.loads.tolist() == [0, 5, 5, 0]
    assert cost.ms == 10 + XAVIER.constants.dla_task_ms


def test_the_gpu_pays_for_what_a_dla_stage_takes_and_gives():
    stage, edges = Assignment(("dla0",), precision="fp16"), Edges(2, 10**6, 1)
    assert XAVIER.stage_cost(stage, {"dla": 1.0}, edges, {"dla": 0.0}).loads[0] > 0.1


def test_busy_neighbours_slow_the_busiest_device():
    slowed = 4 + 5 * XAVIER.constants.contention
    assert XAVIER.period(np.array([4.0, 3, 2, 0])) == pytest.approx(slowed)


def test_what_was_never_fitted_has_the_widest_spread():
    guessed = XAVIER.spread({"gpu", "cpu"})
    assert CostModel(TARGETS["rtx"]).spread({"gpu"}) == guessed
    for kinds in ({"gpu"}, {"gpu", "dla"}):
        low, high = XAVIER.spread(kinds)
        assert guessed[0] < low < 1 < high < guessed[1]


@pytest.mark.parametrize(
    ("in_flight", "throughput"),
    [
        (InFlight(), (2, 8, 4)),
        (InFlight(buffers=1), (5, 5, 1)),
        (InFlight(max_latency=7), (2, 6, 3)),
        (InFlight(max_latency=5), (2.5, 5, 2)),
        (InFlight(max_latency=4.5), (np.inf, 5, 2)),
    ],
)
def test_the_ring_trades_throughput_for_latency(in_flight, throughput):
    assert in_flight.throughput([Assignment(("gpu",), precision="fp16")], 2.0, 5.0) == throughput
