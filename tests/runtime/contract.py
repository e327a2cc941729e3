"""What a pipeline promises on any driver. Subclasses say which, with a `backend` fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from time import perf_counter

import numpy as np
import pytest

from jedic import InputError, JedicError, Pipeline
from tests.runtime.chains import answer, chain, frame, last

SPLITS = ["gpu", "gpu:dla0+dla1:gpu", "gpu:cpu:gpu", "cpu:gpu+cpu:gpu+dla0+dla1", "gpu+gpu:cpu+cpu"]


def numbers(results):
    return [float(last(outputs).flat[0]) for outputs in results]


class Contract:
    @pytest.fixture
    def opened(self, backend, tmp_path):
        pipelines = []

        def open_chain(split="gpu:dla0+dla1:gpu", shape=(1, 4), **options):
            bundle = chain(tmp_path / f"{len(pipelines)}.jedic", split, shape=shape)
            pipelines.append(Pipeline(bundle, backend=backend, **options))
            return pipelines[-1]

        yield open_chain
        for pipeline in pipelines:
            pipeline.close()

    @pytest.mark.parametrize("split", SPLITS)
    @pytest.mark.parametrize("buffers", [1, None])
    def test_every_frame_passes_every_stage(self, opened, split, buffers):
        pipeline = opened(split, buffers=buffers)
        frames = np.random.default_rng(0).integers(99, size=(30, 1, 4)).astype(np.float32)

        results = list(pipeline.map(frames))

        assert not pipeline.is_reference
        expected = answer(frames, split.count(":") + 1)
        np.testing.assert_array_equal([last(outputs) for outputs in results], expected)
        np.testing.assert_array_equal([outputs["t1"] for outputs in results], 2 * frames + 1)

    def test_a_thousand_numbered_frames_come_back_in_order(self, opened):
        results = opened().map(map(frame, range(1000)))
        assert numbers(results) == [answer(number, 3) for number in range(1000)]

    def test_a_source_may_reuse_its_array(self, opened):
        def frames(array=frame(0)):  # noqa: B008
            for number in range(20):
                array[:] = number
                yield array

        assert numbers(opened().map(frames())) == [answer(number, 3) for number in range(20)]

    @pytest.mark.parametrize(("pre_workers", "post_workers"), [(1, 1), (3, 4)])
    def test_items_are_batched_and_the_last_batch_may_be_partial(
        self, opened, pre_workers, post_workers
    ):
        def pre(number, inputs):
            inputs["t0"][...] = number
            return number

        results = opened(shape=(4, 2)).process(
            range(42),
            pre,
            lambda number, outputs: (number, outputs["t3"].tolist()),
            pre_workers=pre_workers,
            post_workers=post_workers,
        )
        assert list(results) == [(n, [[answer(n, 3)] * 2]) for n in range(42)]

    def test_several_threads_share_one_pipeline_without_mixing_frames(self, opened):
        pipeline = opened(buffers=3)

        def use(caller):
            own = range(100 * caller, 100 * caller + 40)
            results = (pipeline.map if caller % 2 else lambda x: map(pipeline.run, x))(
                map(frame, own)
            )
            return numbers(results) == [answer(number, 3) for number in own]

        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(use, range(6)))

    def test_an_abandoned_map_holds_no_buffers(self, opened):
        pipeline = opened(buffers=2)
        kept, dropped = (pipeline.map(map(frame, count())) for _ in range(2))
        next(kept), next(dropped)
        del dropped

        assert numbers([pipeline.run(frame(7)), next(kept)]) == [answer(7, 3), answer(1, 3)]

    def test_closing_ends_a_map_that_another_thread_is_reading(self, opened):
        pipeline, seen, started = opened(), [], threading.Event()

        def read():
            for outputs in pipeline.map(map(frame, count())):
                seen.append(outputs)
                started.set()

        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(read)
            started.wait()
            pipeline.close()
            with pytest.raises(JedicError, match="closed"):
                reader.result()
        assert numbers(seen) == [answer(number, 3) for number in range(len(seen))]

    def test_a_bad_frame_is_refused_and_costs_nothing(self, opened):
        pipeline = opened(buffers=1)
        with pytest.raises(InputError, match="shape"):
            pipeline.run(np.zeros((1, 5), np.float32))
        assert numbers([pipeline.run(frame(1))]) == [answer(1, 3)]

    def test_the_timeline_has_each_step_of_each_batch_in_order(self, opened):
        spans = []
        start = perf_counter()
        pipeline = opened(timeline=spans.append)
        assert len(list(pipeline.map(map(frame, range(6))))) == 6
        end, slack = perf_counter(), 0.05  # a device has its own clock, which is set only roughly

        for batch in range(6):
            steps = [span for span in spans if span.batch == batch]
            assert [span.step for span in steps] == ["pre", "stage 0", "stage 1", "stage 2", "post"]
            assert [span.device for span in steps] == [
                "cpu",
                "gpu",
                f"dla{batch % 2}",
                "gpu",
                "cpu",
            ]
            assert all(start - slack <= span.start <= span.end <= end + slack for span in steps)
            assert steps[1].end <= steps[2].end <= steps[3].end


class DeviceContract(Contract):
    @pytest.mark.parametrize("split", ["gpu:dla0", "cpu:gpu", "gpu:cpu"])
    def test_inputs_and_outputs_can_stay_on_the_device(self, opened, split):
        first, second = opened(split, device_outputs=True), opened(split)

        on_device = [last(first.run(frame(number))) for number in range(12)]
        first.close()  # the caller owns them

        assert on_device[3].__cuda_array_interface__["shape"] == (1, 4)
        np.testing.assert_array_equal(on_device[3].numpy(), answer(frame(3), 2))
        mixed = [*on_device, *map(frame, range(12))]
        expected = [answer(answer(n, 2), 2) for n in range(12)] + [answer(n, 2) for n in range(12)]
        assert numbers(second.map(mixed)) == expected

    def test_a_partial_batch_can_stay_on_the_device(self, opened):
        pipeline = opened("gpu", shape=(4, 2), device_outputs=True)
        x = np.arange(6, dtype=np.float32).reshape(3, 2)

        twice = last(pipeline.run(last(pipeline.run(x))))

        np.testing.assert_array_equal(twice.numpy(), answer(answer(x, 1), 1))
        np.testing.assert_array_equal(twice[1:].numpy(), answer(answer(x[1:], 1), 1))
