"""An application of one's own: count what a YOLO model finds, by class.

    jedic compile zoo:shapes --app examples/custom_application.py:Census -o census.jedic
    jedic run census.jedic photos/ --app examples/custom_application.py:Census -r counts.jsonl

`run` must name the class again, as a bundle may not make it import code. A package can instead
offer the class under a short name, as an entry point in the group "jedic.applications".
"""

from collections import Counter
from typing import ClassVar

from jedic.apps import Yolo


class Census(Yolo):
    # A new key is a new option: --app-option least_area=900
    defaults: ClassVar = {"threshold": 0.5, "least_area": 0.0}

    def postprocess(self, placement, outputs):
        found = super().postprocess(placement, outputs)
        areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1)
        large = found[areas >= self.options["least_area"]]
        return Counter(self.name_of(index) for index in large.classes)
