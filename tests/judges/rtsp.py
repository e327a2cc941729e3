"""GStreamer's RTSP server, and an OpenCV that has GStreamer. Both are Debian's."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.judges.installing import installed

PYTHON = "/usr/bin/python3"
PACKAGES = (
    "gir1.2-gst-rtsp-server-1.0", "python3-gi", "python3-opencv", "python3-venv",
    "gstreamer1.0-plugins-base", "gstreamer1.0-plugins-good", "gstreamer1.0-plugins-bad",
    "gstreamer1.0-plugins-ugly", "gstreamer1.0-libav",
)  # fmt: skip
# What jedic.apps imports, but for OpenCV. Debian's is built against NumPy 1.
_RUNTIME = "av faster-coco-eval ftfy msgspec numpy<2 onnxruntime pillow pyyaml typing-extensions"


def require_packages():
    """Install them if this is root, as in a container, and else skip with the command."""
    install = ["apt-get", "install", "-y", "--no-install-recommends", *PACKAGES]
    if _succeeds("dpkg", "--status", *PACKAGES):
        return
    if os.geteuid() or not (_succeeds("apt-get", "update") and _succeeds(*install)):
        pytest.skip(f"needs GStreamer: sudo {' '.join(install)}")


def python_with_gstreamer():
    def commands(folder):
        return [
            [PYTHON, "-m", "venv", "--system-site-packages", folder],
            [folder / "bin/python", "-m", "pip", "install", *_RUNTIME.split()],
        ]

    return installed("opencv-gstreamer", commands) / "bin/python"


class RtspCamera:
    """A process of its own, so that it can be killed or stopped."""

    def __init__(self, level, fps=10):
        self.level, self._fps, self._port = level, fps, 0
        self.start()
        self.url = f"rtsp://127.0.0.1:{self._port}/video"

    def start(self):
        script = Path(__file__).with_name("rtsp_server.py")
        command = [PYTHON, "-I", script, *map(str, (self._port, self.level, self._fps))]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout as said:
            self._port = int(said.readline())

    def kill(self):
        self.process.kill()
        self.process.wait()


def _succeeds(*command):
    try:
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        return not subprocess.run(command, capture_output=True, env=environment).returncode
    except OSError:
        return False
