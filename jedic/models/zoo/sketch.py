"""Write darknet sections from Python."""

from __future__ import annotations

from typing import Iterable, Sequence

from jedic.models.darknet.cfg import Entry, Section


class Sketch:
    """A network in the making. Each method adds layers after the last, and returns its number."""

    def __init__(self, name: str, size: int, classes: int, relu: bool) -> None:
        self.sections: list[Section] = []
        self.activation = "leaky"  # of the convolutions to come
        self._name, self._classes, self._relu = name, classes, relu
        self.add("net", channels=3, height=size, width=size)

    @property
    def last(self) -> int:
        return len(self.sections) - 2

    def add(self, kind: str, **options: object) -> int:
        if self._relu and options.get("activation") in ("leaky", "mish"):
            options["activation"] = "relu"
        entries = {key: [Entry(_text(value))] for key, value in options.items()}
        self.sections.append(Section(kind, self._name, entries=entries))
        return self.last

    def letterbox(self) -> None:
        self.sections[0].entries["letter_box"] = [Entry("1")]

    def conv(self, filters: int, size: int = 1, stride: int = 1, **options: object) -> int:
        options = {"batch_normalize": 1, "pad": 1, "activation": self.activation, **options}
        return self.add("convolutional", filters=filters, size=size, stride=stride, **options)

    def alternate(self, narrow: int, wide: int, count: int) -> int:
        """Add `count` convolutions: 1x1 to `narrow` channels and 3x3 to `wide`, in turn."""
        for step in range(count):
            self.conv(*((wide, 3) if step % 2 else (narrow, 1)))
        return self.last

    def residuals(self, narrow: int, wide: int, count: int) -> int:
        for _ in range(count):
            start = self.last
            self.alternate(narrow, wide, 2)
            self.shortcut(start)
        return self.last

    def shortcut(self, source: int, activation: str = "linear") -> int:
        return self.add("shortcut", activation=activation, **{"from": source})

    def route(self, *layers: int, **options: object) -> int:
        return self.add("route", layers=layers, **options)

    def join(self, *layers: int) -> int:
        """Put the channels of other layers after those of the last."""
        return self.route(self.last, *layers)

    def fork(self, filters: int, **options: object) -> int:
        """Open a cross-stage block: return a 1x1 branch that passes it, and go back."""
        start, branch = self.last, self.conv(filters, 1, 1, **options)
        self.route(start)
        return branch

    def maxpool(self, size: int = 2, stride: int = 2) -> int:
        return self.add("maxpool", size=size, stride=stride)

    def pyramid_pool(self) -> int:
        start, pools = self.last, [self.maxpool(5, 1)]
        for size in (9, 13):
            self.route(start)
            pools.append(self.maxpool(size, 1))
        return self.route(*reversed(pools), start)

    def upsample(self, filters: int) -> int:
        self.conv(filters)
        return self.add("upsample", stride=2)

    def yolo(
        self, filters: int, anchors: Sequence[int], mask: Iterable[int], **options: object
    ) -> int:
        """Add a 3x3 convolution to `filters` channels, and a head on that."""
        self.conv(filters, 3)
        activation = "logistic" if options.get("new_coords") else "linear"
        self.conv(3 * (5 + self._classes), batch_normalize=0, activation=activation)
        count = len(anchors) // 2
        return self.add(
            "yolo", classes=self._classes, num=count, anchors=anchors, mask=tuple(mask), **options
        )

    def region(self, anchors: Sequence[float]) -> int:
        count = len(anchors) // 2
        self.conv(count * (5 + self._classes), batch_normalize=0, activation="linear")
        return self.add("region", classes=self._classes, num=count, anchors=anchors, softmax=1)


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
