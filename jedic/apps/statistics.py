"""What a run measured, in memory that does not grow with its length."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from jedic.wording import counted

SEEDED = "The weights are seeded, not trained: the results mean nothing."

_BINS_PER_E = 200  # a percentile is right to a quarter of a percent


@dataclass
class Statistics:
    frames: int = 0
    seconds: float = 0.0  # from the first frame's reading to the last one's writing
    skipped: int = 0  # unreadable images, videos and frames
    dropped: int = 0  # live frames that came while the pipeline was full
    interrupted: bool = False
    detections: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    preview: list[str] = field(default_factory=list)  # results in words, if none were saved
    seeded: bool = False
    is_reference: bool = False
    overflowed: int = 0  # frames with more candidates than --top-k
    reconnections: int = 0
    lost: str = ""  # why a live source was given up, which ended the run
    concealed: int = 0  # frames that were run although the decoder filled in a damaged part
    _bins: Counter[int] = field(default_factory=Counter, repr=False)
    _latency_sum: float = field(default=0.0, repr=False)

    def add_frame(self, latency: float) -> None:
        self._bins[round(math.log(max(latency, 1e-9)) * _BINS_PER_E)] += 1
        self._latency_sum += latency
        self.frames += 1

    @property
    def fps(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0

    @property
    def latency_ms(self) -> dict[str, float]:
        """From a live frame's capture, or the start of a file's decoding, to its result."""
        mean = self._latency_sum / max(self.frames, 1)
        return {"mean": 1e3 * mean, "p50": self._percentile(0.5), "p99": self._percentile(0.99)}

    @property
    def status(self) -> int:
        """The command's exit status. 130 is the shell's own for Ctrl-C."""
        is_damaged = self.skipped or self.concealed
        return 130 if self.interrupted else 1 if self.lost else 2 if is_damaged else 0

    def lines(self) -> list[str]:
        latency = ", ".join(f"{name} {ms:.1f} ms" for name, ms in self.latency_ms.items())
        where = " (a reference run on the CPU)" if self.is_reference else ""
        speed = f"{self.seconds:.2f} s: {self.fps:.1f} images/s{where}"
        lines = [*self.preview, f"{counted(self.frames, 'image')} in {speed}"]
        if self.frames:
            lines.append(f"Latency: {latency}")
        if self.detections is not None:
            lines.append(counted(self.detections, "detection"))
        if self.scores:
            lines.append("  ".join(f"{name} {value:.4f}" for name, value in self.scores.items()))
        if self.overflowed:
            lines.append(
                f"In {counted(self.overflowed, 'image')}, more candidates passed the threshold "
                "than --top-k keeps, so the weakest were lost."
            )
        if self.dropped:
            lines.append(f"Dropped {counted(self.dropped, 'frame')} to keep up.")
        if self.reconnections:
            lines.append(f"Reconnected {counted(self.reconnections, 'time')}.")
        if self.skipped:
            lines.append(f"Skipped {counted(self.skipped, 'unreadable image')}.")
        if self.concealed:
            lines.append(f"Ran {counted(self.concealed, 'frame')} that decoded only in part.")
        if self.interrupted:
            lines.append("Interrupted: the results so far are saved.")
        return [*lines, SEEDED] if self.seeded else lines

    def _percentile(self, share: float) -> float:
        below = 0
        for index, count in sorted(self._bins.items()):
            below += count
            if below >= share * self.frames:
                return 1e3 * math.exp(index / _BINS_PER_E)
        return 0.0
