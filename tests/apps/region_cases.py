"""Random frames and regions, on which the kernel must agree with OpenCV on any GPU."""

import types
from contextlib import closing

import numpy as np

from jedic.apps import Image
from jedic.apps.tasks.preprocessing import Preprocessing, Preprocessor
from jedic.backends import DeviceArray
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.cuda.memory import Heap
from jedic.runtime.cuda.regions import INTERPOLATIONS, RegionKernel
from jedic.runtime.frames import COLOURS, FORMATS, YUV, ImageShape, Region

RESIZES = "stretch", "letterbox", "letterbox-corner", "crop", "stretch-crop"


def random_case(rng, heap):
    """Return an image on the host or the GPU, the same on the host, and how to fill a row."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    format, interpolation, turned = pick(FORMATS), pick(INTERPOLATIONS), rng.random() < 0.2
    width, height = (rng.integers(1, 60, 2) * (2 if format in YUV else 1)).tolist()
    rows, depth = height * 3 // 2 if format in YUV else height, {"bgr": 3, "bgrx": 4}.get(format, 1)
    padded = rng.integers(256, size=(rows, width + pick([0, 6]) * (format != "i420"), depth))
    if turned or interpolation == "darknet":  # OpenCV 4 warps in steps of a 32nd of a pixel
        padded = 96 + padded // 8
    padded = padded.astype(np.uint8)
    colours = pick([*COLOURS])
    image = reference = Image.of(padded[:, :width], format, colours)
    if rng.random() < 0.3:
        image = Image.of(on_the_gpu(heap, padded, width), format, colours)
        np.testing.assert_array_equal(image.anew().pixels, reference.pixels)
    if turned or rng.random() < 0.4:
        x, y = (int(rng.integers(side)) for side in (width, height))
        size = (int(rng.integers(1, side + 1)) for side in (width - x, height - y))
        region = Region.turned((x, y), *size, rng.normal()) if turned else Region(*size, x, y)
        image, reference = image.crop(region), reference.crop(region)
    levels = {"channels": pick(["rgb", "bgr"]), "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    settings = Preprocessing(resize=pick(RESIZES), interpolation=interpolation, pad=127.5, **levels)
    layout = ImageShape(pick([3, 3, 1]), *rng.integers(4, 50, 2).tolist(), pick([False, True]))
    dtype = pick(["float32", "float16", "uint8", "int8"])
    return image, reference, Preprocessor(settings, layout, dtype)


def on_the_gpu(heap, padded, width=None):
    array = DeviceArray(heap, padded.shape, np.uint8)
    heap.cuda.copy_now(array.reserve(padded.nbytes), padded.ctypes.data, padded.nbytes)
    shape = len(padded), width or padded.shape[1], *padded.shape[2:]
    interface = {**array.__cuda_array_interface__, "shape": shape, "strides": padded.strides}
    return types.SimpleNamespace(__cuda_array_interface__=interface)


def check_against_opencv(cases):
    rng, cuda = np.random.default_rng(0), open_cuda()
    stream = cuda.new_stream()
    with closing(Heap(cuda)) as heap, closing(RegionKernel(heap, stream)) as kernel:
        for _ in range(cases):
            image, reference, host = random_case(rng, heap)
            new_width, new_height = host.scaled_size(image.width, image.height)
            if new_width * new_height > 64 * host.layout.width * host.layout.height:
                continue  # the host only approximates the centre of so long a strip
            shape = host.layout.of_batch(1)
            found = kernel.try_out(shape, host.dtype, lambda x: host.describe(image, x, 0))  # noqa: B023
            host.write(reference, expected := np.empty_like(found))

            difference = np.abs(host.layout.planes(found.astype(float) - expected))
            levels = difference.max(axis=(1, 2)) / host.gains
            case = image.raw.format, image.raw.colours, image.region, host.settings
            # A turned region is resampled twice, and each time may round the other way.
            is_turned = image.region is not None and image.region.sine
            assert levels.max() < (2.2 if is_turned else 1.2), case
    cuda.destroy_stream(stream)
