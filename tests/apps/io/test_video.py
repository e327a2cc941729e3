import struct
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest

from jedic.apps import Source, run_bundle
from tests.apps.clips import level_of, overwrite, packets_of, seconds_of, write_video
from tests.apps.test_run import read_lines
from tests.apps.watching import level_meter

STEADY = np.arange(30) / 25
UNSTEADY = [*STEADY[:10], *np.arange(1, 11) * 0.8]


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    return level_meter(tmp_path_factory.mktemp("meter") / "level.jedic", batch=1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*paths):
    source = Source(paths)
    return list(source.frames([], 1)), source


@pytest.mark.parametrize("ending", ["mp4", "mov", "mkv", "avi", "ts", "flv", "h264"])
def test_a_whole_video_gives_each_frame_in_order_and_on_time(ending):
    frames, source = read(write_video(f"x.{ending}", STEADY))

    assert [level_of(frame) for frame in frames] == list(range(30))
    assert [frame.timestamp for frame in frames] == pytest.approx(STEADY, abs=1e-3)
    assert (source.skipped, source.concealed) == (0, 0)


@pytest.mark.parametrize("name", ["x.avi", "x.mkv", "x.mov"])
@pytest.mark.parametrize("bad", [0, 12, 28, 29])
def test_a_damaged_frame_is_counted_and_the_rest_keep_their_numbers(cli, meter, name, bad):
    start, end = packets_of(clip := write_video(name, STEADY, "mjpeg"))[bad]
    overwrite(clip, start, bytes(end - start))

    said = cli("run", meter, clip, "-r", "r.jsonl", status=2).text

    assert [record["frame"] for record in read_lines("r.jsonl")] == [
        *range(bad),
        *range(bad + 1, 30),
    ]
    assert f"frame {bad} of {name} is damaged" in said
    assert "Skipped 1 unreadable" in said


@pytest.mark.parametrize("seed", range(24))
def test_every_frame_that_a_plain_loop_decodes_is_given(seed):
    random = np.random.default_rng(seed)
    clip = write_video(f"x.{['mp4', 'mkv'][seed % 2]}", STEADY, ["libx264", "mpeg4"][seed % 3 == 0])
    for start, end in random.permutation(packets_of(clip)[1:])[:2]:
        first = random.choice([start, (start + end) // 2])
        overwrite(clip, first, random.bytes(end - first))
    expected, errors = [], 0
    with av.open(str(clip)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        for packet in file.demux(video=0):
            errors += 1
            with suppress(av.FFmpegError):
                expected += packet.decode()
                errors -= 1

    frames, source = read(clip)

    assert len(frames) == len(expected)
    assert source.skipped == (errors if seed % 3 == 0 else 30 - len(expected))
    assert source.concealed == sum(frame.is_corrupt for frame in expected)


def test_a_frame_that_decodes_in_part_is_run_and_counted(cli, meter):
    start, end = packets_of(clip := write_video("x.mp4", STEADY, "mpeg4"))[10]
    overwrite(clip, (start + end) // 2, bytes((end - start) // 2))

    out = cli("run", meter, clip, status=2).out

    assert "30 images" in out
    assert "1 frame that decoded only in part" in out


@pytest.mark.parametrize("name", ["x.avi", "x.mkv", "x.mp4"])
@pytest.mark.parametrize("kept", [15, 28])
def test_a_video_that_is_cut_short_is_counted(cli, meter, name, kept):
    clip = write_video(name, STEADY, "mjpeg", movflags="faststart")
    clip.write_bytes(clip.read_bytes()[: packets_of(clip)[kept - 1][1]])

    said = cli("run", meter, clip, status=2).text

    assert f"{kept} images" in said
    assert "of the 1.2 s that it states" in said


def test_sound_that_outlasts_the_picture_is_no_damage():
    with av.open("x.mkv", "w") as file:
        video, sound = file.add_stream("mpeg4", 25), file.add_stream("pcm_s16le", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        file.mux(video.encode(av.VideoFrame(640, 480)) + video.encode() + sound.encode(silence))

    frames, source = read("x.mkv")

    assert (len(frames), source.skipped) == (1, 0)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_stream_may_change_its_size(meter, codec):
    parts = [write_video("x.ts", STEADY, codec, (width, 48)).read_bytes() for width in (128, 32)]
    Path("both.ts").write_bytes(b"".join(parts))

    assert run_bundle(meter, "both.ts", results="r.jsonl", draw="d.mp4").status == 0

    assert [record["width"] for record in read_lines("r.jsonl")] == [128] * 30 + [32] * 30
    assert seconds_of("d.mp4") == pytest.approx(np.arange(60) / 25, abs=1e-3)
    last = read("d.mp4")[0][-1].content.pixels
    assert (last.shape, last[:, :40].max() < 20) == ((48, 128, 3), True)  # bars, and no stretching


@pytest.mark.parametrize("ending", ["mp4", "mov", "mkv", "avi", "webm", "ts", "flv"])
def test_a_video_of_variable_rate_is_drawn_at_its_true_length(meter, ending):
    clip = write_video("x.mkv", UNSTEADY)

    for _ in range(2):  # and a drawing may be drawn again
        assert run_bundle(meter, clip, results="r.jsonl", draw=f"d.{ending}").status == 0

    assert [record["timestamp"] for record in read_lines("r.jsonl")] == pytest.approx(UNSTEADY)
    drawn, source = read(f"d.{ending}")
    assert [frame.timestamp for frame in drawn] == pytest.approx(UNSTEADY, abs=2e-3)
    assert source.skipped == 0


def test_inputs_follow_one_another_in_one_video(meter, pictures):
    clip = write_video("x.mp4", [0, 0.04, 0.08])

    run_bundle(meter, [clip, pictures / "0001.jpg", clip, clip], draw="d.mkv")

    assert seconds_of("d.mkv") == pytest.approx([0, 0.04, 0.08, 0.12, *np.arange(8, 14) / 25])


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_a_phones_video_is_set_upright(matrix, upright):
    clip = write_video("x.mp4", STEADY[:2])
    stored = read(clip)[0][1].content.pixels
    a, b, c, d = (value << 16 for value in matrix)
    overwrite(clip, clip.read_bytes().index(b"tkhd") + 44, struct.pack(">5i", a, b, 0, c, d))

    np.testing.assert_array_equal(read(clip)[0][1].content.pixels, upright(stored))


@pytest.mark.parametrize(
    ("space", "full", "bgr"),
    [(2, False, (21, 70, 181)), (1, False, (18, 78, 191)), (1, True, (29, 83, 182))],
)
def test_a_videos_own_colour_space_and_range_are_used(space, full, bgr):
    """The values are those of BT.601 and BT.709 for Y 100, Cb 90 and Cr 180."""
    planes = np.repeat(np.uint8([100, 90, 180]), [32, 8, 8])[:, None].repeat(32, 1)
    with av.open("x.webm", "w") as file:
        stream = file.add_stream("libvpx-vp9", 25, options={"lossless": "1"})
        stream.width = stream.height = 32
        stream.codec_context.colorspace, stream.codec_context.color_range = space, 1 + full
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())

    np.testing.assert_allclose(read("x.webm")[0][0].content.pixels[9, 9].astype(int), bgr, atol=2)


def test_a_files_name_is_never_taken_for_an_address(meter):
    write_video("x.mp4", STEADY[:2]).rename("concat:y.mp4")

    assert run_bundle(meter, "concat:y.mp4", draw="md5:z.mp4").frames == 2
    assert len(seconds_of(Path("md5:z.mp4").absolute())) == 2


@pytest.mark.parametrize("name", ["x.mp4", "x.avi", "x.flv"])
def test_a_cut_last_frame_costs_no_other(name):
    clip = write_video(name, STEADY, movflags="faststart")
    with av.open(name) as file:
        *_, last = (x for x in file.demux(video=0) if x.size)
        clip.write_bytes(clip.read_bytes()[: last.pos + last.size - 10])

    frames, source = read(clip)

    assert (len(frames) >= 29, source.skipped > 0) == (True, True)


@pytest.mark.parametrize(
    ("name", "codec"), [("x.mkv", "mjpeg"), ("x.flv", "flv"), ("x.ts", "libx264")]
)
def test_a_stretch_that_ffmpeg_passes_by_is_counted(name, codec):
    clip = write_video(name, STEADY, codec, cluster_time_limit="100")
    with av.open(name) as file:
        places = [packet.pos for packet in file.demux(video=0) if packet.size]
    overwrite(clip, places[10] - 8, bytes(places[19] - places[10]))

    frames, source = read(clip)

    assert (15 < len(frames) < 25, source.skipped > 0) == (True, True)


@pytest.mark.parametrize(("name", "times"), [("x.asf", STEADY), ("x.ts", np.arange(8) * 15.0)])
def test_times_that_are_stored_oddly_keep_the_length(name, times):
    frames, source = read(write_video(name, times))

    assert (frames[-1].timestamp, source.skipped) == (pytest.approx(times[-1], abs=0.05), 0)


def test_an_mp4_file_that_lacks_only_its_last_packet_is_cut_short():
    clip = write_video("x.mp4", STEADY, movflags="faststart")
    clip.write_bytes(clip.read_bytes()[: packets_of(clip)[-1][0]])

    frames, source = read(clip)

    assert (len(frames), source.skipped) == (29, 1)
