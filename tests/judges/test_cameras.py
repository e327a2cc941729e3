"""Real RTSP servers and real GStreamer pipelines. With -s, they print what they measured."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from jedic.apps import Source
from tests.apps.clips import write_clip
from tests.apps.watching import level_meter, watching
from tests.doubles.camera import HttpCamera
from tests.judges import rtsp
from tests.judges.installing import CHECKOUT

pytestmark = pytest.mark.cameras

# Prints the size and middle pixel of a source's third frame. With a second argument, this is a
# Jetson whose decoder is those elements.
_READ = """
import json, logging, sys
from jedic.apps import Source
from jedic.apps.io import gstreamer
logging.basicConfig(level=logging.INFO)
if sys.argv[2:]:
    gstreamer.find_board, gstreamer.DECODER = object, sys.argv[2]
*_, frame = Source(sys.argv[1], limit=3 if "rtsp" in sys.argv[1] else None).frames([], 1)
pixels = frame.content.pixels
print(json.dumps([frame.number + 1, pixels.shape, pixels[20, 20].tolist()]))
"""


@pytest.fixture(scope="module", autouse=True)
def _packages():
    rtsp.require_packages()


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    return level_meter(tmp_path_factory.mktemp("meter") / "level.jedic", batch=8)


@pytest.fixture
def serve():
    cameras = []

    def start(*arguments, **options):
        cameras.append(rtsp.RtspCamera(*arguments, **options))
        return cameras[-1]

    yield start
    for camera in cameras:
        camera.kill()


@pytest.fixture(scope="module")
def read():
    python = rtsp.python_with_gstreamer()

    def run(*arguments):
        command = [python, "-c", _READ, *arguments]
        return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=120)

    return run


def held():
    """Return this process's threads, FFmpeg's included, its open files and its megabytes."""
    threads, files = (len(list(Path("/proc/self", x).iterdir())) for x in ("task", "fd"))
    return np.array([threads, files, int(Path("/proc/self/statm").read_text().split()[1]) / 256])


def test_eight_streams_with_one_killed_and_one_stalled(meter, serve):
    cameras = [serve(30 + 25 * index) for index in range(8)]
    source = Source([camera.url for camera in cameras])
    killed, stalled = source.cameras[:2]
    holdings, noticed = [], []

    with watching(meter, source) as run:
        run.wait_for_more(range(8), 30)
        for outage in range(1, 4):
            cameras[0].kill()
            cameras[1].process.send_signal(signal.SIGSTOP)
            start = time.monotonic()
            for camera in killed, stalled:
                run.wait_for(lambda camera=camera: not camera.is_up)
                noticed.append(round(time.monotonic() - start, 1))
            run.wait_for_more(range(2, 8), 20)
            cameras[0].start()
            cameras[1].process.send_signal(signal.SIGCONT)
            run.wait_for(lambda n=outage: killed.reconnections == stalled.reconnections == n)
            run.wait_for_more(range(8), 30)
            holdings.append(held())

    gaps = [np.diff([frame.time for frame in run.frames[x]]).max() for x in range(2, 8)]
    print(f"noticed after {noticed} s; longest healthy gap {max(gaps):.2f} s; held {holdings}")
    for index, camera in enumerate(cameras):
        frames = run.frames[index]
        assert all(abs(level - camera.level) <= 4 for level in run.levels[index])
        assert [frame.number for frame in frames] == list(range(len(frames)))
    assert [camera.reconnections for camera in source.cameras] == [3, 3, *[0] * 6]
    assert (max(noticed) < 10, max(gaps) < 2) == (True, True)
    assert (holdings[-1] - holdings[0] <= [2, 2, 15]).all()


def test_a_run_ends_cleanly_while_cameras_keep_it_waiting(meter):
    with ExitStack() as serving:
        silent = [serving.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(6)]
        urls = [f"http://127.0.0.1:{server.getsockname()[1]}/" for server in silent]
        good = serving.enter_context(closing(HttpCamera()))
        command = [sys.executable, "-m", "jedic", "run", meter, good.url, *urls, "--limit", "5"]
        statuses = {subprocess.run(command, capture_output=True).returncode for _ in range(20)}

    assert statuses == {0}


def test_48_cameras_that_are_slow_to_open_come_up_together(meter):
    with ExitStack() as serving:
        cameras = [serving.enter_context(closing(HttpCamera(fps=5, delay=3))) for _ in range(48)]
        start = time.time()
        with watching(meter, [camera.url for camera in cameras]) as run:
            run.wait_for_more(range(48), 1)

    print(f"all were up after {max(x[0].time for x in run.frames.values()) - start:.1f} s")
    assert [camera.connections for camera in cameras] == [1] * 48


@pytest.mark.parametrize("max_wait", [0.04, 0.3])
def test_a_slow_source_waits_no_longer_than_max_wait(meter, serve, max_wait):
    """Eight frames would take 1.4 s to come. The pipeline's own latency is that with no wait."""
    url, worst = serve(100, fps=5).url, []
    for wait in 0, max_wait:
        with watching(meter, url, max_wait=wait) as run:
            run.wait_for_more([0], 30)
        worst.append(run.statistics.latency_ms["p99"])

    print(f"oldest result: {worst[0]:.0f} ms with no wait, {worst[1]:.0f} ms with {max_wait} s")
    assert 1e3 * max_wait <= worst[1] < 1e3 * max_wait + worst[0] + 100  # the rest is jitter


@pytest.mark.parametrize(
    "ending",
    [
        *(f"video/x-raw,format={x} ! appsink" for x in ("NV12", "I420", "YV12", "UYVY", "BGR")),
        *(f"video/x-raw,format={x} ! appsink" for x in ("BGRx", "RGBA", "RGBx", "RGB")),
        "video/x-raw,format=RGBA ! identity ! appsink",
        "video/x-raw,format=NV12 ! identity ! appsink",
    ],
)
def test_pipelines_of_any_format_give_colour_frames_and_end(read, ending):
    source = "videotestsrc num-buffers=5 pattern=solid-color foreground-color=0xffe67814"
    outcome = read(f"{source} ! video/x-raw,width=320,height=240 ! identity ! {ending}")

    count, shape, pixel = json.loads(outcome.stdout)
    assert (count, shape) == (5, [240, 320, 3])
    np.testing.assert_allclose(pixel, (20, 120, 230), atol=4)


@pytest.mark.parametrize("decoder", ["avdec_h264 ! videoconvert", "nvv4l2decoder ! nvvidconv"])
def test_the_jetson_pipeline_plays_with_another_decoder_and_falls_back_without(
    read, serve, decoder
):
    outcome = read(serve(100).url.replace("//", "//me:hush@hush@"), decoder)

    _, shape, pixel = json.loads(outcome.stdout)
    assert shape == [240, 320, 3]
    np.testing.assert_allclose(pixel, 100, atol=4)
    assert ("decoded on the CPU" in outcome.stderr) == decoder.startswith("nv")
    assert "hush" not in outcome.stderr


def test_the_jetson_pipeline_plays_every_frame_of_a_file(read, tmp_path):
    clip = write_clip(tmp_path / "clip.avi", 12).rename(tmp_path / 'a "b" ! c.avi')

    outcome = read(clip, "jpegdec ! videoconvert")

    assert json.loads(outcome.stdout)[:2] == [12, [48, 64, 3]]
    assert "decoded on the CPU" not in outcome.stderr


def test_the_cpu_takes_up_a_file_where_the_jetson_pipeline_stops(read, tmp_path):
    outcome = read(
        write_clip(tmp_path / "clip.avi", 12), "jpegdec ! identity eos-after=5 ! videoconvert"
    )

    assert json.loads(outcome.stdout)[:2] == [12, [48, 64, 3]]


def test_a_pipeline_that_fails_shows_no_password(read, serve):
    (camera := serve(100)).kill()

    outcome = read(f"rtspsrc location={camera.url} user-id=me user-pw=hush ! decodebin ! appsink")

    assert ("cannot open the video" in outcome.stderr, "hush" in outcome.stderr) == (True, False)
