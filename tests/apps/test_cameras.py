"""Live sources, against a small HTTP camera. tests/judges/test_cameras.py has real RTSP servers."""

import gc
import json
import logging
import re
import socket
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import cv2
import pytest

import jedic
from jedic.apps import Source, run_bundle, runner
from jedic.apps.io import camera, decoding
from jedic.apps.metrics import parse_address
from tests.apps.clips import seconds_of, write_clip, write_video
from tests.apps.test_run import read_lines
from tests.apps.watching import PATIENCE, level_meter, watching
from tests.doubles.camera import HttpCamera


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    return level_meter(tmp_path_factory.mktemp("meter") / "level.jedic", batch=8)


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(camera, "PAUSES", (0.0, 0.02))
    monkeypatch.setenv("no_proxy", "*")
    cameras = []

    def start(*arguments, **options):
        cameras.append(HttpCamera(*arguments, **options))
        return cameras[-1]

    yield start
    for each in cameras:
        each.close()


def test_eight_cameras_go_on_while_one_is_off_and_one_stalls(meter, serve, monkeypatch, caplog):
    monkeypatch.setattr(camera, "STALL", PATIENCE)  # so that a busy machine stalls no other
    cameras = [serve(20 + 25 * index) for index in range(8)]
    source = Source([each.url for each in cameras])
    killed, stalled = source.cameras[:2]
    stalled.patience = 0.5

    with watching(meter, source) as run:
        run.wait_for_more(range(8))
        cameras[0].is_on = False
        cameras[1].flowing.clear()
        run.wait_for(lambda: not (killed.is_up or stalled.is_up))
        run.wait_for_more(range(2, 8))
        cameras[0].is_on = True
        cameras[1].flowing.set()
        run.wait_for(lambda: killed.reconnections and stalled.reconnections)
        run.wait_for_more(range(8))

    for index, each in enumerate(cameras):
        frames = run.frames[index]
        assert all(abs(level - each.level) <= 2 for level in run.levels[index])
        assert [frame.number for frame in frames] == list(range(len(frames)))
    assert [each.connections for each in cameras[2:]] == [1] * 6
    assert f"{cameras[0].url} has dropped" in caplog.text
    assert f"{cameras[1].url} has stalled" in caplog.text


def test_a_partial_batch_leaves_by_default_and_latency_counts_from_capture(meter, serve):
    class Aged(Source):
        def frames(self, inputs, batch):
            with closing(super().frames(inputs, batch)) as frames:
                frame = next(frames)
                yield frame._replace(captured=frame.captured - 1000)
                assert has_result.wait(PATIENCE)  # the batch of 8 cannot fill until then

    has_result = threading.Event()

    statistics = run_bundle(meter, Aged(serve().url), progress=lambda *_: has_result.set())

    assert statistics.frames == 1
    assert statistics.latency_ms["mean"] > 1e6


def test_records_and_drawings_tell_sources_apart(cli, meter, serve, pictures):
    clip, before = serve(file=write_clip("clip.avi", 9).read_bytes()), time.time()
    url = clip.url.replace("//", "//me:secret@")
    inputs = f"{url}?token=secret1", pictures / "0001.jpg", f"{url}?token=secret2"

    said = cli("run", meter, *inputs, "-r", "r.jsonl", "--draw", "d/x.avi").text

    records = read_lines("r.jsonl")
    live = [record for record in records if record["source"] != 1]
    assert all(before - 1 < record["time"] < time.time() + 1 for record in live)
    assert ["time" in record for record in records if record["source"] == 1] == [False]
    assert len({record["image_id"] for record in records}) == 19
    assert len({record["file_name"] for record in records}) == 3
    assert "secret" not in said + Path("r.jsonl").read_text()
    for source, name in enumerate(["x-0.avi", "x.avi", "x-2.avi"]):
        drawn = cv2.VideoCapture(f"d/{name}").get(cv2.CAP_PROP_FRAME_COUNT)
        assert drawn == sum(record["source"] == source for record in records)


def test_a_source_that_is_lost_for_good_ends_the_run_with_status_1(cli, meter, serve):
    healthy, dead = serve(), serve()
    dead.is_on = False

    outcome = cli("run", meter, healthy.url, dead.url, "--retries", 2, status=1)

    assert "error: source 1 is lost, after 2 retries" in outcome.err
    assert dead.connections == 3


def test_a_run_whose_only_camera_never_opens_is_refused(cli, meter, serve):
    dead = serve()
    dead.is_on = False
    assert "address, path and password" in cli("run", meter, dead.url, status=2).err


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_camera_that_never_answers_is_given_up(monkeypatch, scheme):
    monkeypatch.setattr(camera, "PAUSES", (0,))
    monkeypatch.setattr(decoding, "OPENING", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://me:hush@127.0.0.1:{silent.getsockname()[1]}/video"
        with pytest.raises(camera.SourceLost, match="does not answer") as lost:
            next(Source(url, retries=1).frames([], 1))
    assert "hush" not in str(lost.value)


def test_cameras_that_never_answer_delay_no_other(serve, monkeypatch):
    monkeypatch.setattr(decoding, "OPENING", 10 * PATIENCE)
    good = serve(fps=100, frames_per_connection=4)
    with ExitStack() as opened:
        silent = [opened.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        source = Source([*(f"http://127.0.0.1:{x.getsockname()[1]}/" for x in silent), good.url])
        frames = opened.enter_context(closing(source.frames([], 1)))
        next(frames)
        for server in silent:  # so all eight are in the middle of opening
            opened.enter_context(server.accept()[0])
        connections = good.connections
        while good.connections < connections + 2:
            assert next(frames).source == 8


@pytest.mark.parametrize("draw", ["clips", "clips/video.mp4"])
def test_a_restarted_service_keeps_its_recordings_and_results(cli, meter, serve, pictures, draw):
    url, outputs = serve(fps=50).url, ["-r", "r.jsonl", "--draw", draw]
    cli("run", meter, url, *outputs, "--limit", 6)
    first = Path("clips/video.mp4").read_bytes()

    cli("run", meter, url, *outputs, "--limit", 4)
    cli("run", meter, write_clip("video.avi", 3), *outputs)

    assert Path("clips/video.mp4").read_bytes() == first
    names = ["video.mp4", "video.1.mp4", "video.2.mp4"]
    assert [len(seconds_of(f"clips/{name}")) for name in names] == [6, 4, 3]
    assert [len(read_lines(name)) for name in ("r.1.jsonl", "r.2.jsonl", "r.jsonl")] == [6, 4, 3]


def test_a_recording_keeps_the_times_of_capture(cli, meter, serve):
    cli("run", meter, serve(fps=10).url, "-r", "r.jsonl", "--draw", "x.mp4", "--limit", 5)

    times = [record["time"] for record in read_lines("r.jsonl")]
    assert seconds_of("x.mp4") == pytest.approx([time - times[0] for time in times], abs=0.02)


def test_pauses_grow_and_a_frame_resets_them(serve, monkeypatch):
    monkeypatch.setattr(camera, "PAUSES", (1, 2, 3))
    flaky, pauses = serve(frames_per_connection=4), []

    class Lane:
        drops, is_set = False, staticmethod(lambda: False)
        closed = property(lambda self: self)

        def put(self, frame, on_full):
            return True

        def wait(self, seconds):
            pauses.append(seconds)
            flaky.is_on = len(pauses) == 3

    with pytest.raises(camera.SourceLost):
        camera.Camera(0, flaky.url, "flaky", retries=4).watch(Lane(), None)

    assert pauses == [1, 2, 3, 1, 2, 3, 3]


def test_a_stream_that_states_its_length_is_simply_over(cli, meter, serve):
    clip = serve(file=write_clip("clip.avi", 12).read_bytes())

    outcome = cli("run", meter, clip.url)

    assert ("12 images" in outcome.out, "warning" in outcome.err) == (True, False)


@pytest.mark.parametrize("name", ["clip.h264", "clip.ts", "clip.mkv"])
def test_a_file_on_a_server_is_run_once(cli, meter, serve, name):
    clip = serve(file=write_video(name, [n / 25 for n in range(30)]).read_bytes())
    assert "30 images" in cli("run", meter, clip.url, "--limit", 99).out


def test_a_stream_that_always_ends_early_is_cut_short(cli, meter, serve):
    clip = serve(file=write_clip("clip.avi", 40).read_bytes()[:50_000])

    assert "is cut short" in cli("run", meter, clip.url, status=2).err
    assert clip.connections == 2


def test_a_stream_that_ends_early_goes_on_where_it_was(meter, serve, tmp_path):
    whole = write_clip(tmp_path / "clip.avi", 40).read_bytes()
    clip, numbers = serve(file=whole[: len(whole) // 2]), []
    for frame in Source(clip.url).frames([], 1):
        numbers.append(frame.number)
        if frame.number == 10:
            clip.file = whole
    assert numbers == list(range(40))


@pytest.mark.parametrize("times", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_reconnections_leak_nothing(serve, times, caplog):
    caplog.set_level(logging.ERROR, "jedic")  # pytest would keep the warnings
    source, held = Source(serve(fps=1000, frames_per_connection=4).url), []
    tracemalloc.start()
    try:
        with closing(source.frames([], 1)) as frames:
            for goal in (5, 5 + times):
                while source.cameras[0].reconnections < goal:
                    next(frames)
                files = len(list(Path("/proc/self/fd").iterdir()))
                gc.collect()  # which empties Python's free lists of tuples
                held.append((threading.active_count(), files, tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()

    threads, files, memory = (after - before for before, after in zip(*held))
    assert (threads < 8, files < 8, memory < 300_000) == (True, True, True), held


@pytest.mark.parametrize("ending", ["\n", "", '\n{"image_id": 1, "fi'])
def test_a_restart_appends_after_the_last_whole_line(cli, meter, pictures, ending):
    Path("r.jsonl").write_text(json.dumps({"earlier": True}) + ending)

    cli("run", meter, pictures, "-r", "r.jsonl", "--append")

    assert [x.get("image_id") for x in read_lines("r.jsonl")] == [None, *range(1, 8)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--append"], "needs a file"),
        (["--append", "-r", "r.json"], "JSON Lines"),
        (["--retries", "1"], "for cameras"),
        (["--max-wait", "-1"], "milliseconds"),
        (["--metrics", "http"], "Give a port"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, meter, pictures, flags, message):
    assert message in cli("run", meter, pictures, *flags, status=2).err


def test_metrics_are_on_loopback_unless_a_host_is_given():
    assert parse_address(9100) == parse_address(":9100") == ("127.0.0.1", 9100)
    assert parse_address("[::1]:80") == ("::1", 80)


def test_metrics_count_by_source_and_by_stage(meter, serve, caplog):
    parser = pytest.importorskip("prometheus_client.parser")
    caplog.set_level(logging.INFO, "jedic")
    source = Source([serve().url, serve(frames_per_connection=4).url], drop_oldest=True)
    fetch = build_opener(ProxyHandler({})).open

    with watching(meter, source, metrics=0) as run:
        run.wait_for(lambda: source.cameras[1].reconnections >= 2)
        run.wait_for_more([0, 1], 6)
        url = re.search(r"http://127.0.0.1:\d+/metrics", caplog.text)[0]
        with fetch(url) as page:
            families = list(parser.text_string_to_metric_families(page.read().decode()))

    values = {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}
    for index in "01":
        assert 5 <= values["jedic_frames_total", index] <= len(run.frames[int(index)])
        assert values["jedic_latency_seconds_sum", index] > 0
        assert values["jedic_dropped_frames_total", index] <= source.cameras[int(index)].dropped
    assert values["jedic_reconnections_total", "1"] >= 2
    for stage in "pre", "stage 0", "post":
        assert values["jedic_stage_busy_seconds_total", "cpu", "first", stage] > 0
    with pytest.raises(OSError, match="refused"):
        fetch(url)


def test_the_application_and_the_stages_are_of_one_version(pictures, tmp_path, monkeypatch):
    path, check = level_meter(tmp_path / "level.jedic", batch=1), runner._check_source

    def recompile(*arguments):
        level_meter(path, batch=2)
        check(*arguments)

    monkeypatch.setattr(runner, "_check_source", recompile)
    with pytest.raises(jedic.JedicError, match="replaced while"):
        run_bundle(path, pictures)
