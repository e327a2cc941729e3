"""Record tegrastats while a run lasts, and work out power and GPU load from what it prints."""

from __future__ import annotations

import logging
import re
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Iterable, Iterator

from jedic.files import create_file
from jedic.overwriting import refuse_foreign

log = logging.getLogger(__name__)

# "GPU 310/298" on Xavier, "VDD_GPU_SOC 4940mW/4940mW" on Orin: now, then the mean since the start.
_RAIL = re.compile(r"(?<!\S)([A-Z][A-Z0-9_]*) +([0-9]{1,7})(?:mW)?(?:/[0-9]+(?:mW)?)+(?!\S)")
_GPU_LOAD = re.compile(r"(?<!\S)GR3D(?:_FREQ)? +(100|[0-9]{1,2})%")
_WHOLE_MODULE = ("VDD_IN", "POM_5V_IN", "VIN")
_INSIDE_ANOTHER_RAIL = "VDDQ_VDD2_1V8AO"  # AGX Orin's VIN_SYS_5V0 includes it
_TIMEOUT = 2.0  # seconds


class Power:
    """Means over the lines of a tegrastats log."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.samples = 0
        self._milliwatts: Counter[str] = Counter()
        self._readings: Counter[str] = Counter()
        self._load, self._loads = 0, 0
        for line in lines:
            self.add(line)

    def add(self, line: str) -> None:
        rails = {name: int(now) for name, now in _RAIL.findall(line)}
        self._milliwatts.update(rails)
        self._readings.update(rails.keys())
        if load := _GPU_LOAD.search(line):
            self._load, self._loads = self._load + int(load[1]), self._loads + 1
        self.samples += bool(rails or load)

    @property
    def rails(self) -> dict[str, float]:
        """The watts of the rails that make up the total: the module's input, if it has a sensor."""
        names = [name for name in _WHOLE_MODULE if name in self._readings][:1]
        names = names or [name for name in self._readings if name != _INSIDE_ANOTHER_RAIL]
        return {name: self._milliwatts[name] / self._readings[name] / 1000 for name in names}

    @property
    def watts(self) -> float | None:
        return sum(self.rails.values()) if self.rails else None

    @property
    def gpu_percent(self) -> float | None:
        return self._load / self._loads if self._loads else None


@contextmanager
def recording(path: Path) -> Iterator[Power | None]:
    """Log tegrastats to `path` ten times a second. Without it, say so and yield None."""
    if (program := shutil.which("tegrastats")) is None:
        log.warning("tegrastats, which comes with a Jetson, is not here: power is not measured.")
        yield None
        return
    refuse_foreign(path, rb"\A[0-9: -]*RAM [0-9]+/[0-9]+MB", "a log of tegrastats")
    with create_file(path) as file:
        try:
            process = subprocess.Popen(
                [program, "--interval", "100"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for us; the frames in flight still count
            )
        except OSError as error:
            log.warning("cannot start %s (%s): power is not measured.", program, error.strerror)
            yield None
            return
        # Through a pipe, so that tegrastats ends with this process, however that ends.
        power, heard = Power(), threading.Event()
        arguments = process.stdout, file, power, heard
        reader = threading.Thread(target=_copy, args=arguments, daemon=True)
        reader.start()
        try:
            yield power
            heard.wait(_TIMEOUT)  # a run shorter than one interval still gets that reading
        finally:
            if (status := process.poll()) is not None:
                log.warning("tegrastats ended before the run did, with status %d.", status)
            _stop(process)
            reader.join(_TIMEOUT)


def _copy(lines: IO[bytes], file: IO[bytes], power: Power, heard: threading.Event) -> None:
    with lines:
        try:
            for line in lines:
                if not line.endswith(b"\n"):  # tegrastats was stopped halfway through it
                    break
                power.add(line.decode(errors="replace"))
                file.write(line)
                heard.set()
        except (OSError, ValueError) as error:  # the disk is full, or the log was closed
            log.warning("the power log is cut short: %s", error)
    heard.set()


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TIMEOUT)
    process.kill()
    process.wait()
