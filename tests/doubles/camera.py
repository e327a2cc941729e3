"""A network camera: Motion JPEG over HTTP, on loopback."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np


class HttpCamera:
    """Every pixel of its frames is `level`. Given a `file`, it serves that instead."""

    def __init__(self, level=0, fps=20, frames_per_connection=None, file=None, delay=0):
        self.level, self.fps, self.file = level, fps, file
        self.delay = delay  # seconds before it answers
        self.frames_per_connection = frames_per_connection
        self.connections = 0
        self.is_on = True  # off, it drops its connections and refuses new ones
        self.flowing = threading.Event()  # cleared, it stalls
        self.flowing.set()
        camera = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(OSError):
                    camera._answer(self)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/video"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.is_on = False
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        self.connections += 1
        time.sleep(self.delay)
        request.send_response(200 if self.is_on else 503)
        if self.file is not None:
            request.send_header("Content-Length", str(len(self.file)))
            request.end_headers()
            request.wfile.write(self.file)
            return
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), self.level, np.uint8))[1].tobytes()
        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
        sent = 0
        while self.flowing.wait() and self.is_on and sent != self.frames_per_connection:
            request.wfile.write(head + jpeg + b"\r\n")
            sent += 1
            time.sleep(1 / self.fps)
