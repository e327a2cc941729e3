"""What the user gave to calibrate and check INT8 with: samples, or a table of ranges."""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from typing import Iterator

from jedic.errors import InputError
from jedic.ir import Graph
from jedic.ir.layers import after_merging
from jedic.options import Options
from jedic.passes.int8.range_table import RangeTable, check_table_fits, read_table
from jedic.passes.int8.samples import Sample, SampleReader, Workbench
from jedic.passes.outline import Outline
from jedic.runtime.host.sessions import CannotLoad


class CalibrationData:
    """It is all read at once, so that a bad file fails early."""

    def __init__(self, graph: Graph, model: Outline, options: Options, bench: Workbench) -> None:
        self.reader = SampleReader(model, options, bench)
        self._table = read_table(options.calibration, graph)
        self.samples: list[Sample] = []
        self.validation: list[Sample] = []
        if options.calibration is not None and self._table is None:
            self.samples = self.reader.collect("--calibration", options.calibration)
        if options.validation is not None:
            self.validation = self.reader.collect("--validation", options.validation)
        self.checked_on = self.validation or self.samples
        are_photos = all(frame.is_image and frame.is_file for frame in self.checked_on)
        if options.annotations is not None and not (self.reader.scorer and are_photos):
            raise InputError(
                "--annotations needs image files, and a model with an application.",
                "Give those, naming the application with --app, or leave --annotations out.",
            )

    def given_ranges(self, simplified: Graph, imported: RangeTable) -> RangeTable:
        """Join the user's table, which must be this graph's, to that of a Q/DQ model."""
        if self._table is not None:
            check_table_fits(self._table, simplified)
        given = self._table or imported
        in_fp16 = after_merging(simplified.metadata, given.fp16_layers)
        return given._replace(ranges={**given.ranges, **imported.ranges}, fp16_layers=in_fp16)

    @property
    def sha256(self) -> str | None:
        """Of the samples' contents in order, or of the ranges."""
        parts = [x.content for x in self.samples] or (self._table and [ascii(self._table.ranges)])
        return hashlib.sha256("".join(parts).encode()).hexdigest() if parts else None


def require_ranges(options: Options, imported: RangeTable) -> None:
    if options.calibration is None and not imported.ranges:
        raise InputError(
            "INT8 needs to know the range of each tensor.",
            "Add --calibration with a folder of images, or a TensorRT calibration cache.",
        )


@contextmanager
def running_here() -> Iterator[None]:
    try:
        yield
    except CannotLoad as error:
        raise InputError(
            f"INT8 is calibrated and checked by running the model here, but {error.message}",
            "Give a custom operator's library with --plugin, or calibrate from a cache alone.",
        ) from None
