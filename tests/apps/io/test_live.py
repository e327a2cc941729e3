import errno
import logging
import os
import threading
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from jedic import InputError
from jedic.apps import Source
from jedic.apps.io import camera, capture, gstreamer, v4l2, video
from jedic.apps.io.addresses import is_live, public_name, public_names
from jedic.apps.io.merging import Merger
from tests.apps.clips import level_of, write_video

ORANGE = np.full((4, 6, 3), (20, 120, 230), np.uint8)


class Opened(list):
    """What was opened and released. `frame(address)` is what a capture gives, if anything."""

    frame = staticmethod(lambda address: ORANGE)


@pytest.fixture
def opened(monkeypatch):
    """Stand in for cameras and streams, each of which states and gives 3 frames."""
    calls = Opened()

    class Capture:
        def __init__(self, *arguments):
            calls.append(arguments[:2])
            self.left, self.frame = 3, calls.frame(str(arguments[0]))

        def isOpened(self):
            return True

        def get(self, key):
            return {cv2.CAP_PROP_FRAME_COUNT: 3, cv2.CAP_PROP_FRAME_HEIGHT: 4}.get(key, 0)

        def set(self, key, value):
            pass

        def read(self):
            self.left -= 1
            return self.left >= 0 and self.frame is not None, self.frame

        def release(self):
            calls.append("released")

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    return calls


def frames(*arguments, **options):
    return list(Source(*arguments, **options).frames([], 1))


@pytest.mark.parametrize(
    ("given", "arguments", "name"),
    [
        ("camera:1", (1,), "camera1"),
        ("/dev/video2", (2,), "camera2"),
        ("0", (0,), "camera0"),
        ("src ! appsink", ("src ! appsink", cv2.CAP_GSTREAMER), "src ! appsink"),
        ("src!appsink", ("src!appsink", cv2.CAP_GSTREAMER), "src!appsink"),
    ],
)
def test_live_sources_are_opened_and_released(opened, given, arguments, name):
    taken = frames(given)

    assert [(frame.name, frame.number) for frame in taken] == [(name, 0), (name, 1), (name, 2)]
    assert opened == [arguments, "released"]


@pytest.mark.usefixtures("opened")
def test_every_live_frame_is_delivered_or_counted():
    source = Source("camera:0", drop_oldest=True)

    taken = list(source.frames([], 1))

    assert (len(taken) + source.dropped, taken[-1].number) == (3, 2)


def test_a_slow_consumer_gets_the_newest_item_and_then_the_error():
    first_taken, all_made, dropped = threading.Event(), threading.Event(), []

    def camera(lane):
        lane.put(0)
        first_taken.wait()
        for item in range(1, 10):
            lane.put(item, lambda: dropped.append(1))
        all_made.set()
        raise OSError("unplugged")

    merger = Merger()
    merger.add(camera, drop_oldest=True)
    items = merger.items(lambda: False)
    assert next(items) == 0
    first_taken.set()
    all_made.wait()

    assert (next(items), len(dropped)) == (9, 8)
    with pytest.raises(OSError, match="unplugged"):
        next(items)


def test_sources_that_all_have_a_frame_are_served_in_turn():
    merger, full, served = Merger(), [threading.Semaphore(0) for _ in range(3)], []

    def endless(index):
        return lambda lane: all(lane.put(index, full[index].release) for _ in count())

    for index in range(3):
        merger.add(endless(index))
    with closing(merger.items(lambda: False)) as items:
        served.append(next(items))
        for lane in merger._lanes:
            while not lane.waiting:
                full[0].acquire(timeout=0.01)
        served += islice(items, 3)

    assert sorted(served[1:]) == [0, 1, 2]
    assert served[-1] == served[0]


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://me:hush@cam/1",
        "rtsp://me:hush%2Fhush@hush[hush hush@cam:554/1",
        "rtsp://me:pw=hush@cam/1",
        "http://cam:80/video?user=me&pwd=hush@hush&t=hush",
        "rtsp://cam/user=me_password=hush_channel=1",
        "rtsp://cam/1;jsessionid=hush",
        "rtspsrc location=rtsp://cam/1 user-id=me user-pw=hush ! appsink",
        "rtspsrc location=rtsp://cam/1 USER_PW = 'hush ! hush' proxy-pw=hush\\ hush ! appsink",
        'rtspsrc location="rtsp://me:hush hush@cam/1" user-pw="hush\\" hush" ! appsink',
        "souphttpsrc location=http://cam/1 proxy=me:hush@cam:3128 ! appsink",
        "srtsrc uri=srt://cam:1?passphrase=hush passphrase=(string)hush ! appsink",
    ],
)
def test_no_spelling_of_a_password_is_shown(address):
    name = public_name(address)
    assert (is_live(address), "hush" in name, "cam" in name) == (True, False, True)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://10.0.0.1:554/live?user=me@corp.example", "rtsp://10.0.0.1:554/live"),
        ("rtsp://me:hush@[::1]:554/door@front", "rtsp://[::1]:554/door@front"),
        ("http://cam:80/v.cgi?p=my@hush#hush", "http://cam:80/v.cgi"),
        ("RTSP://cam/door@front", "rtsp://cam/door@front"),
        ("rtspsrc location=rtsp://cam:554! appsink", "rtspsrc location=rtsp://cam:554! appsink"),
        ("udp://@239.0.0.1:1234", "udp://239.0.0.1:1234"),
    ],
)
def test_an_at_sign_after_the_host_changes_no_host(address, name):
    assert public_name(address) == name


@pytest.mark.parametrize(
    "password", ["hush/hush", "12/hush", "#hush", "1?hush", "x@hush.io/hush", "1?hush=x"]
)
@pytest.mark.parametrize(
    "form", ["rtsp://me:{}@cam/1", "rtspsrc location=rtsp://me:{}@cam ! appsink"]
)
def test_a_password_that_would_be_taken_for_a_host_is_refused(form, password):
    with pytest.raises(InputError, match="%2F") as refusal:
        Source(form.format(password))
    assert "hush" not in str(refusal.value)


def test_a_mistyped_url_is_not_repeated():
    with pytest.raises(InputError, match="well-formed") as refusal:
        Source("rtsp:/me:hush@cam/1")
    assert "hush" not in str(refusal.value)


def test_sources_that_differ_in_their_query_keep_distinct_names():
    queries = "channel=1&key=a", "channel=2&key=a", "key=a", "key=b"
    names = public_names(dict(enumerate(f"rtsp://cam/?{query}" for query in queries)))
    endings = [name[len("rtsp://cam/") :] for name in names.values()]
    assert endings == ["?channel=1", "?channel=2", "#2", "#3"]


@pytest.mark.parametrize("caps", ["format=I420", "format=(string)NV12,width=6 ! queue", "width=6"])
def test_planar_frames_become_colour(opened, caps):
    planes = cv2.cvtColor(ORANGE, cv2.COLOR_BGR2YUV_I420)
    if "NV12" in caps:
        planes[4:] = planes[4:].reshape(2, -1).T.reshape(2, -1)
    opened.frame = lambda address: ORANGE if "format=BGR" in address else planes

    taken = frames(f"src ! video/x-raw,format=YV12 ! convert ! video/x-raw,{caps} ! appsink")

    assert len(taken) == 3
    np.testing.assert_allclose(taken[0].content.pixels.astype(int), ORANGE, atol=3)


@pytest.mark.parametrize("caps", ["format=RGBA", "format=(string)RGBx", "format=RGBA ! identity"])
def test_red_and_blue_are_not_swapped(opened, caps):
    rgba = cv2.cvtColor(ORANGE, cv2.COLOR_BGR2RGBA)
    opened.frame = lambda address: ORANGE if "format=BGR" in address else rgba

    taken = frames(f"src ! video/x-raw,{caps} ! appsink")

    np.testing.assert_array_equal([frame.content.pixels for frame in taken], [ORANGE] * 3)


@pytest.fixture
def jetson(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(gstreamer, "find_board", object)
    monkeypatch.setattr(gstreamer, "has_gstreamer", lambda: True)
    monkeypatch.setattr(video, "_in_hardware", {})
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "jedic")


def in_hardware(taken):
    return [np.array_equal(frame.content.pixels, ORANGE) for frame in taken]


@pytest.mark.usefixtures("jetson")
def test_a_file_decoded_in_hardware_keeps_its_times_and_ends_on_the_cpu(opened, caplog):
    times = [0, 0.04, 0.5, 0.54, 2]

    taken = frames(write_video("a clip.mp4", times))

    assert in_hardware(taken) == [True] * 3 + [False] * 2
    assert [frame.timestamp for frame in taken] == pytest.approx(times)
    assert [level_of(frame) for frame in taken[3:]] == [3, 4]


@pytest.mark.usefixtures("jetson")
@pytest.mark.parametrize("is_silent", [False, True])
def test_a_decoder_that_gives_nothing_is_tried_once(opened, monkeypatch, caplog, is_silent):
    monkeypatch.setattr(capture, "OPENING", 0.05)
    answer = threading.Event()
    opened.frame = lambda address: answer.wait() and None if is_silent else None

    taken = frames([write_video(name, [0, 1]) for name in ("a.mp4", "b.mp4")])

    assert in_hardware(taken) == [False] * 4
    assert len([call for call in opened if "nvv4l2decoder" in call[0]]) == 1
    assert caplog.text.count("decoded on the CPU") == 1
    answer.set()


@pytest.mark.usefixtures("jetson")
@pytest.mark.parametrize("works", [True, False])
def test_a_camera_that_was_off_still_gets_the_hardware(opened, monkeypatch, caplog, works):
    clip, decoder, attempts = write_video("a.mp4", [0, 1, 2]), video._decoder, count()

    def connect(address, name, patience):
        return decoder(clip if next(attempts) else Path("off"), name)

    monkeypatch.setattr(video, "_decoder", connect)
    opened.frame = lambda address: ORANGE if works else None

    taken = frames("rtsp://me:hush@hush@cam/1", retries=1)

    assert in_hardware(taken) == [works] * 3
    assert 'location="rtsp://me:hush%40hush@cam/1"' in opened[0][0]
    assert ("decoded on the CPU" in caplog.text, "hush" in caplog.text) == (not works, False)


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Make /dev/video0, /dev/video1 and so on, each with one format."""

    def ioctl(handle, request, question):
        assert (request, len(question)) == (0xC0405602, 64)
        if any(question[:4]):
            raise OSError(errno.EINVAL, "no further format")
        return question[:12] + os.read(handle, 32).ljust(52, b"\0")

    def plug(*descriptions):
        for number, description in enumerate(descriptions):
            (tmp_path / f"video{number}").write_text(description)

    monkeypatch.setattr(v4l2, "DEVICES", tmp_path)
    monkeypatch.setattr(v4l2.fcntl, "ioctl", ioctl)
    return plug


@pytest.mark.usefixtures("jetson")
@pytest.mark.parametrize(
    ("given", "start"),
    [
        ("csi:1", "nvarguscamerasrc sensor-id=1 "),
        ("camera:1", "nvarguscamerasrc sensor-id=0 "),
        ("camera:0", "0"),
    ],
)
def test_a_csi_sensor_is_read_through_argus(opened, plug_in, given, start):
    plug_in("YUYV 4:2:2", "10-bit Bayer RGRG/GBGB")
    bgrx = cv2.cvtColor(ORANGE, cv2.COLOR_BGR2BGRA)
    opened.frame = lambda address: bgrx if "BGRx" in address else ORANGE

    assert in_hardware(frames(given)) == [True] * 3
    assert str(opened[0][0]).startswith(start)


@pytest.mark.usefixtures("jetson", "opened")
def test_one_of_several_csi_sensors_must_be_named_as_such(plug_in):
    plug_in(*["10-bit Bayer RGRG/GBGB"] * 2)
    with pytest.raises(InputError, match="csi:0 to csi:1"):
        frames("/dev/video1")


def test_a_camera_that_hangs_is_left_behind_only_so_often(opened, monkeypatch):
    monkeypatch.setattr(capture, "OPENING", 0.02)
    monkeypatch.setattr(camera, "PAUSES", (0,))
    answer = threading.Event()
    opened.frame = lambda address: answer.wait() and None

    with pytest.raises(camera.SourceLost, match="has stalled"):
        frames("camera:7", retries=9)

    assert opened == [(7,)] * 4
    answer.set()
