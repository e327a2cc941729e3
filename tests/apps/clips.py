"""Small videos, whole and damaged."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

STEP = 7  # grey levels from one frame of `write_video` to the next


def write_clip(path, frames):
    """Noise, in Motion JPEG."""
    video = cv2.VideoWriter(str(path), int.from_bytes(b"MJPG", "little"), 10, (64, 48))
    for seed in range(frames):
        video.write(np.random.RandomState(seed).randint(0, 256, (48, 64, 3), np.uint8))
    video.release()
    return Path(path)


def write_video(path, times, codec="libx264", size=(64, 48), **options):
    """The top of each frame is a grey that tells its number, and the rest is noise."""
    tick = Fraction(1, 25 if Path(path).suffix == ".avi" or codec == "mpeg2video" else 1000)
    with av.open(str(path), "w", container_options=options) as file:
        stream = file.add_stream(codec, 25, options={"g": "10", "qmax": "12", "threads": "1"})
        stream.width, stream.height = size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.time_base = tick
        noise = np.random.RandomState(0).randint(0, 256, (size[1], size[0], 3), np.uint8)
        for number, time in enumerate(times):
            pixels = np.roll(noise, number, axis=1)
            pixels[:16] = 20 + STEP * number
            frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
            frame.pts, frame.time_base = round(time / tick), tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(path)


def level_of(frame):
    """Return the number that a frame of `write_video` shows."""
    return round((frame.content.pixels[:8].mean() - 18) / STEP)


def seconds_of(path):
    with av.open(str(path)) as file:
        times = [frame.time for frame in file.decode(video=0)]
    return [time - times[0] for time in times]


def packets_of(path):
    """Return where each packet's bytes start and end, in the order of decoding."""
    content = path.read_bytes()
    with av.open(str(path)) as file:
        packets = [(bytes(x), x.pos) for x in file.demux(video=0) if x.size]
    return [(start := content.index(data, at), start + len(data)) for data, at in packets]


def overwrite(path, start, data):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(data)
