"""What applications return. Each kind draws and serializes itself."""

from jedic.apps.results.detections import Detections
from jedic.apps.results.maps import DepthMap, Mask, Picture
from jedic.apps.results.result import Result
from jedic.apps.results.whole_image import Features, Ranking

__all__ = ["DepthMap", "Detections", "Features", "Mask", "Picture", "Ranking", "Result"]
