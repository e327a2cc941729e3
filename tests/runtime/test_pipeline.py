import asyncio
import gc
import os
import sys
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from jedic import InputError, JedicError, Pipeline
from jedic.runtime import timeline
from tests.doubles.machines import eventually
from tests.runtime.chains import OnHost, answer, chain, frame, last, name_of
from tests.runtime.contract import numbers


@pytest.fixture
def opened(tmp_path):
    """Each test also shows that no thread of its pipelines is left."""
    before = set(threading.enumerate())

    def open_chain(split="gpu:dla0+dla1:gpu", shape=(1, 4), **options):
        bundle = chain(tmp_path / "chain.jedic", split, shape=shape)
        return Pipeline(bundle, backend=name_of(OnHost), **options)

    yield open_chain
    eventually(lambda: set(threading.enumerate()) <= before)


def fill(number, inputs):
    inputs["t0"][...] = number
    return number


def failing_at_five(function):
    def wrapped(number, *arguments):
        if number == 5:
            raise ZeroDivisionError("five")
        return function(number, *arguments)

    return wrapped


@pytest.mark.parametrize("place", ["source", "pre", "post"])
@pytest.mark.parametrize(("batch", "max_wait"), [(1, None), (3, None), (5, None), (8, 60)])
def test_the_callers_exception_follows_the_results_before_it(opened, place, batch, max_wait):
    steps = {"source": lambda number: number, "pre": fill, "post": lambda number, _: number}
    steps[place] = failing_at_five(steps[place])
    seen = []
    with opened(shape=(batch, 4)) as pipeline:
        source = map(steps["source"], count())
        with pytest.raises(ZeroDivisionError, match="five"):
            seen.extend(pipeline.process(source, steps["pre"], steps["post"], max_wait=max_wait))

        assert seen == [0, 1, 2, 3, 4]
        assert numbers([pipeline.run(frame(1))]) == [answer(1, 3)]


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit])
def test_a_failing_stage_is_named_and_stops_the_pipeline(opened, monkeypatch, failure):
    def during(stage, total):
        if stage == 1 and total.flat[0] == answer(5, 1):
            raise failure("broken")

    monkeypatch.setattr(OnHost, "during", during)
    with opened() as pipeline:
        with pytest.raises(JedicError, match="stage 1 on dla1 failed: broken"):
            list(pipeline.map(map(frame, count())))
        with pytest.raises(JedicError, match="stage 1 on dla1 failed: broken"):
            pipeline.run(frame(0))


def test_a_stalled_stage_is_named_and_holds_up_nothing(opened, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(OnHost, "during", lambda stage, _: stage == 1 and release.wait())
    monkeypatch.setattr("jedic.runtime.front_end.STALLED_TIMEOUT", 0.01)
    with opened(timeout=0.5) as pipeline, pytest.raises(JedicError, match="stage 1 has stalled"):
        list(pipeline.map(map(frame, count())))
    release.set()


def test_a_slow_consumer_holds_the_source_back(opened):
    taken = []
    with opened(buffers=3) as pipeline:
        results = pipeline.map(frame(taken.append(number) or number) for number in count())
        for read in range(1, 20):
            next(results)
            eventually(lambda: len(taken) >= read + 3)  # noqa: B023
            assert len(taken) <= read + 5
        results.close()


def test_stages_work_at_the_same_time(opened, monkeypatch):
    together = threading.Barrier(3, timeout=30)
    meeting = {0: 2, 1: answer(1, 1), 2: answer(0, 2) + answer(0, 1)}  # frames 2, 1 and 0
    monkeypatch.setattr(OnHost, "during", lambda i, x: x.flat[0] == meeting[i] and together.wait())
    with opened() as pipeline:
        assert numbers(pipeline.map(map(frame, range(3)))) == [answer(n, 3) for n in range(3)]


def test_a_source_that_blocks_holds_up_neither_results_nor_closing(opened):
    release = threading.Event()

    def camera():
        yield frame(1)
        release.wait()

    with opened(buffers=1) as pipeline:
        results = pipeline.map(camera())
        assert numbers([next(results), pipeline.run(frame(2))]) == [answer(1, 3), answer(2, 3)]
    with pytest.raises(JedicError, match="closed"):
        next(results)
    release.set()


@pytest.mark.parametrize("max_wait", [0, 0.01])
def test_a_partial_batch_leaves_after_max_wait_while_the_source_blocks(opened, max_wait):
    release = threading.Event()

    def camera():
        yield from range(6)
        release.wait()
        yield from count(6)

    with opened(shape=(4, 2)) as pipeline:
        results = pipeline.process(camera(), fill, lambda _, y: last(y)[0, 0], max_wait=max_wait)
        assert [next(results) for _ in range(6)] == [answer(n, 3) for n in range(6)]
        release.set()
        assert [next(results) for _ in range(6, 50)] == [answer(n, 3) for n in range(6, 50)]
        results.close()


def test_batches_are_full_while_items_come_within_max_wait(opened):
    with opened(shape=(4, 2)) as pipeline:
        places = pipeline.process(range(10), fill, lambda _, row: row.index, max_wait=60)
        assert list(places) == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


def test_submitting_does_not_wait_and_closing_lets_every_submission_end(opened, monkeypatch):
    release, reused = threading.Event(), frame(0)
    monkeypatch.setattr(OnHost, "during", lambda *_: release.wait())
    with opened(shape=(3, 4), buffers=2) as pipeline:
        futures = [pipeline.submit(reused.fill(number) or reused) for number in range(20)]
        wrong = pipeline.submit(np.zeros(7))
        assert futures.pop().cancel()
        release.set()

    assert numbers(future.result(0) for future in futures) == [answer(n, 3) for n in range(19)]
    assert last(futures[0].result()).shape == (1, 4)
    assert isinstance(wrong.exception(), InputError)
    with pytest.raises(JedicError, match="closed"):
        pipeline.submit(reused)


def test_a_full_queue_holds_its_submitter_back_and_a_cancelled_item_never_runs(opened, monkeypatch):
    release, ran, futures = threading.Event(), [], []
    monkeypatch.setattr(OnHost, "during", lambda _, x: release.wait() and ran.append(x.flat[0]))
    with opened("gpu", buffers=1) as pipeline, ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(
            lambda: [futures.append(pipeline.submit(frame(n))) for n in range(99)]
        )
        eventually(lambda: len(futures) == 65)
        time.sleep(0.05)
        assert len(futures) == 65  # one in flight, and the queue
        assert all(future.cancel() for future in futures[1:60])
        release.set()
        submitting.result()

    assert ran == [0, *range(60, 99)]


def test_one_worker_of_each_kind_sees_the_items_in_order(opened):
    filled, read = [], []

    def pre(number, inputs):
        time.sleep(0.001 * (number % 3))
        return filled.append(number) or number

    with opened() as pipeline:
        steps = pre, lambda number, _: read.append(number)
        list(pipeline.process(range(60), *steps, pre_workers=1, post_workers=1))
    assert filled == read == list(range(60))


def test_a_batch_that_blocks_after_quick_ones_holds_up_no_other(opened, monkeypatch):
    monkeypatch.setattr("jedic.runtime.front_end._Flight.was_quick", lambda self: True)
    together = threading.Barrier(2, timeout=30)

    def pre(number, inputs):
        return together.wait() if number in (20, 21) else 0

    with opened("gpu") as pipeline:
        assert len(list(pipeline.process(range(30), pre, lambda *_: None))) == 30


def test_asyncio_can_await_a_submission_whose_callback_closes_the_pipeline(opened):
    pipeline = opened()

    async def ask():
        future = pipeline.submit(frame(3))
        future.add_done_callback(lambda _: pipeline.close())
        return await asyncio.wrap_future(future)

    assert numbers([asyncio.run(ask())]) == [answer(3, 3)]


def test_waiting_for_a_buffer_that_cannot_come_free_times_out(opened):
    with opened(buffers=1, timeout=0.5) as pipeline:
        with pytest.raises(JedicError, match="none of the 1 buffers came free"):
            list(pipeline.process([1], fill, lambda *_: pipeline.run(frame(0))))
        assert numbers([pipeline.run(frame(1))]) == [answer(1, 3)]


def test_a_queue_that_moves_may_be_longer_than_the_timeout(opened, monkeypatch):
    monkeypatch.setattr(OnHost, "during", lambda *_: time.sleep(0.03))
    with opened("gpu", buffers=1, timeout=0.5) as pipeline, ThreadPoolExecutor(25) as pool:
        assert len(list(pool.map(pipeline.run, map(frame, range(25))))) == 25


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_at_once_and_leaves_the_parent_working(opened):
    with opened() as pipeline:
        begun = pipeline.map(map(frame, count()))
        next(begun)
        if (child := os.fork()) == 0:
            told = 0
            try:
                uses = [pipeline.run, pipeline.submit, lambda x: [*pipeline.map([x])]]
                for use in [*uses, lambda _: next(begun)]:
                    with pytest.raises(JedicError, match="forked"):
                        use(frame(0))
                    told += 1
                pipeline.close()
            finally:
                os._exit(told)
        assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == 4
        assert numbers([next(begun)]) == [answer(1, 3)]
        begun.close()


def test_a_writer_waits_for_a_pipeline_that_is_opening(opened, monkeypatch, tmp_path):
    load, writers, waited = OnHost.load, [], []

    def loading(self, *arguments):
        if not writers:
            writers.append(threading.Thread(target=chain, args=[tmp_path / "chain.jedic", "gpu"]))
            writers[0].start()
            writers[0].join(0.2)
        waited.append(writers[0].is_alive())
        return load(self, *arguments)

    monkeypatch.setattr(OnHost, "load", loading)
    with opened("gpu:cpu:gpu") as pipeline:
        writers[0].join()
        assert numbers([pipeline.run(frame(1))]) == [answer(1, 3)]
        with pytest.raises(JedicError, match="was replaced"):
            pipeline.bundle.check()
    assert waited == [True, True]


def test_a_bundle_that_another_program_replaces_while_it_opens_is_refused(
    opened, monkeypatch, tmp_path
):
    load, other = OnHost.load, chain(tmp_path / "other.jedic", "gpu:cpu", shape=(2, 4))

    def loading(self, *arguments):
        (tmp_path / "chain.jedic").rename(tmp_path / "old")
        other.path.rename(tmp_path / "chain.jedic")
        return load(self, *arguments)

    monkeypatch.setattr(OnHost, "load", loading)
    with pytest.raises(JedicError, match="was replaced"):
        opened("gpu:cpu")


def test_a_worker_may_close_its_own_pipeline(opened):
    pipeline = opened()
    with pytest.raises(JedicError, match="closed"):
        list(pipeline.process(count(), fill, lambda *_: pipeline.close()))


def test_the_collector_may_end_a_map_on_one_of_its_own_workers(opened):
    dropped, collected = threading.Event(), threading.Event()

    def pre(number, inputs):
        if number == 1:
            dropped.wait()
            gc.collect()
            collected.set()
        return fill(number, inputs)

    with opened() as pipeline:
        cycle = [pipeline.process(count(), pre, lambda number, _: number)]
        cycle.append(cycle)
        assert next(cycle[0]) == 0
        del cycle
        dropped.set()
        collected.wait()
        assert numbers([pipeline.run(frame(1))]) == [answer(1, 3)]


def test_a_pipeline_that_is_dropped_closes_itself(opened):
    assert numbers(opened().map([frame(2)])) == [answer(2, 3)]


def test_a_closed_pipeline_says_so(opened):
    with opened() as pipeline:
        pipeline.close()
    with pytest.raises(JedicError, match="closed"):
        pipeline.run(frame(0))
    with pytest.raises(JedicError, match="closed"):
        list(pipeline.map([frame(0)]))


def test_results_belong_to_the_caller(opened):
    with opened(buffers=1) as pipeline:
        first, _ = pipeline.run(frame(1)), pipeline.run({"t0": frame(2)})
    assert list(first) == ["t3", "t1"]
    np.testing.assert_array_equal(first["t3"], answer(frame(1), 3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"t00": frame(0)}, "Did you mean t0"),
        ({}, "given none"),
        (np.zeros((2, 4), np.float32), r"shape \(2, 4\)"),
        (np.zeros((1, 4), np.uint8), "is uint8"),
        ([[1.0], [1.0, 2.0]], "not an array"),
        (None, "shape"),
        (
            types.SimpleNamespace(__cuda_array_interface__={"shape": (1, 4), "typestr": "<f4"}),
            "runs on the CPU",
        ),
    ],
)
def test_a_wrong_frame_is_explained(opened, given, message):
    with opened() as pipeline, pytest.raises(InputError, match=message):
        pipeline.run(given)


@pytest.mark.parametrize(
    "options", [{"buffers": 0}, {"timeout": 0}, {"timeout": float("nan")}, {"device_outputs": True}]
)
def test_a_wrong_option_is_refused(opened, options):
    with pytest.raises(InputError):
        opened(**options)


def test_steps_carry_nvtx_ranges(opened, monkeypatch, request):
    pushed, popped = [], []
    nvtx = types.SimpleNamespace(
        push_range=lambda message, domain: pushed.append(message),
        pop_range=lambda domain: popped.append(domain),
    )
    monkeypatch.setitem(sys.modules, "nvtx", nvtx)
    timeline._nvtx.cache_clear()
    request.addfinalizer(timeline._nvtx.cache_clear)
    with opened("gpu:dla0") as pipeline:
        list(pipeline.map([frame(0)]))

    assert pushed == ["pre", "stage 0 on gpu", "stage 1 on dla0", "post"]
    assert popped == ["jedic"] * 4


@pytest.mark.slow
def test_a_soak_loses_nothing_and_grows_nothing(opened):
    samples = []
    tracemalloc.start()
    with opened() as pipeline:
        results = pipeline.process(range(100_000), fill, lambda _, outputs: last(outputs).flat[0])
        for number, result in enumerate(results):
            assert result == answer(number, 3)
            if number % 10_000 == 5_000:
                samples.append((tracemalloc.get_traced_memory()[0], threading.active_count()))
    tracemalloc.stop()

    memory, threads = zip(*samples)
    assert number == 99_999
    assert max(memory) - min(memory) < 100_000  # one byte a frame would show
    assert len(set(threads)) == 1
