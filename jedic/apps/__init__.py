"""Applications: what turns images into a model's inputs, and its outputs into results."""

from jedic.apps.instances import Instance, Outcome, run_instances
from jedic.apps.io.sources import Source
from jedic.apps.io.writer import Writer
from jedic.apps.pixels import Image
from jedic.apps.results import DepthMap, Detections, Features, Mask, Picture, Ranking, Result
from jedic.apps.runner import run_bundle
from jedic.apps.statistics import Statistics
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.darknet import Yolo
from jedic.apps.tasks.detector import Detector

__all__ = [
    "Application",
    "DepthMap",
    "Detections",
    "Detector",
    "Features",
    "Image",
    "Instance",
    "Mask",
    "Outcome",
    "Picture",
    "Ranking",
    "Result",
    "Source",
    "Statistics",
    "Writer",
    "Yolo",
    "run_bundle",
    "run_instances",
]
