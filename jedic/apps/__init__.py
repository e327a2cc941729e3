"""Applications: what turns images into a model's inputs, and its outputs into results.

The names in ``__all__`` are public. The others serve the compiler and the commands.
"""

from jedic.apps.application import Application
from jedic.apps.darknet import Yolo
from jedic.apps.detector import Detector
from jedic.apps.images import Image
from jedic.apps.images import UnreadableImage as UnreadableImage
from jedic.apps.listing import list_files as list_files
from jedic.apps.options import parse_options as parse_options
from jedic.apps.registry import configure as configure
from jedic.apps.registry import open_application as open_application
from jedic.apps.results import Detections, Mask, Picture, Ranking
from jedic.apps.runner import run as run
from jedic.apps.runner import run_bundle
from jedic.apps.scorer import Score as Score
from jedic.apps.scorer import Scorer as Scorer
from jedic.apps.scoring import agreement as agreement
from jedic.apps.scoring import open_scorer as open_scorer
from jedic.apps.sources import Source
from jedic.apps.statistics import Statistics
from jedic.apps.tensors import read_tensors as read_tensors
from jedic.apps.writer import Writer

__all__ = [
    "Application",
    "Detections",
    "Detector",
    "Image",
    "Mask",
    "Picture",
    "Ranking",
    "Source",
    "Statistics",
    "Writer",
    "Yolo",
    "run_bundle",
]
