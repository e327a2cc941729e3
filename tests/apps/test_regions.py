"""The region kernel: its source on the real NVRTC, and on the simulated GPU against OpenCV."""

import ctypes
import locale
import signal
import sys
import threading
from contextlib import closing
from importlib import import_module, metadata

import av
import cv2
import numpy as np
import pytest

import jedic
from benchmarks.int8 import MODELS
from jedic.apps import Image, Source, run_bundle
from jedic.apps.inference import ImageJob
from jedic.apps.tasks.preprocessing import Preprocessing, Preprocessor
from jedic.passes.int8.dequantizing import dequantize, is_quantized
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.cuda.memory import Heap
from jedic.runtime.cuda.nvrtc import compile_source
from jedic.runtime.cuda.regions import SOURCE, RegionKernel
from jedic.runtime.frames import ImageShape, Region
from tests.apps.region_cases import check_against_opencv, on_the_gpu
from tests.apps.test_run import Watcher
from tests.doubles.nvrtc import COMPILER, make_nvrtc

needs_a_compiler = pytest.mark.skipif(COMPILER is None, reason="needs a C++ compiler")


@pytest.mark.parametrize("capability", ["8.7", "11.0"], ids=["orin", "thor"])
def test_the_real_bindings_compile_it(capability):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _library_of("nvidia-cuda-nvrtc")
    assert compile_source(nvrtc, SOURCE, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(("cuda", "capability"), [(11, "7.2"), (11, "8.7"), (12, "8.7")])
def test_the_nvrtc_of_earlier_jetpacks_compiles_it_and_leaves_no_trace(cuda, capability):
    nvrtc = _Bindings(_library_of(f"nvidia-cuda-nvrtc-cu{cuda}"))
    encoding = locale.getpreferredencoding(False)
    assert compile_source(nvrtc, SOURCE, capability).startswith(b"\x7fELF")
    assert locale.getpreferredencoding(False) == encoding

    (held := threading.Lock()).acquire()
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    (rescue := threading.Timer(20, held.release)).start()
    with pytest.raises(KeyboardInterrupt):
        held.acquire()
    assert rescue.is_alive()
    rescue.cancel()


class _Bindings:
    """The few calls of NVRTC's bindings, for a library of another CUDA than theirs."""

    def __init__(self, library):
        self._library = library

    def nvrtcCreateProgram(self, source, name, *headers):
        program = ctypes.c_void_p()
        status = self._library.nvrtcCreateProgram(
            ctypes.byref(program), source, name, 0, None, None
        )
        return status, program

    def nvrtcCompileProgram(self, program, count, options):
        return (
            self._library.nvrtcCompileProgram(program, count, (ctypes.c_char_p * count)(*options)),
        )

    def nvrtcDestroyProgram(self, program):
        self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def __getattr__(self, name):
        function, size = getattr(self._library, name), ctypes.c_size_t()
        if name.endswith("Size"):
            return lambda program: (function(program, ctypes.byref(size)), size.value)
        return function


def _library_of(package):
    try:
        files = sorted(x.locate() for x in metadata.files(package) if ".so." in x.name)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {package}")
    _, library = (ctypes.CDLL(str(file)) for file in files if ".alt." not in file.name)
    return library


@needs_a_compiler
@pytest.mark.parametrize("machine", ["jetson", "workstation"])
def test_it_matches_opencv_within_one_grey_level(machines, machine):
    getattr(machines, machine)()
    check_against_opencv(400)


@needs_a_compiler
@pytest.mark.parametrize("size", [(333, 500), (1920, 1080), (100, 70)])
def test_its_bilinear_filter_rounds_as_opencvs_does(machines, size):
    machines.workstation()
    image = Image.of(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    host = Preprocessor(Preprocessing(resize="stretch"), ImageShape(3, 160, 224, True), "uint8")
    stream = (cuda := open_cuda()).new_stream()
    with closing(Heap(cuda)) as heap, closing(RegionKernel(heap, stream)) as kernel:
        found = kernel.try_out((1, 160, 224, 3), "uint8", lambda x: host.describe(image, x, 0))
    cuda.destroy_stream(stream)
    host.write(image, expected := np.empty_like(found))
    assert np.mean(found != expected) < 0.001


@pytest.fixture
def on_a_gpu(machines, tmp_path):
    """A discrete GPU, and a function that compiles for it."""
    if COMPILER is None:
        pytest.skip("needs a C++ compiler")
    gpu, names = machines.workstation().gpu, iter("abcd")

    def compiled(model="zoo:shapes", **options):
        options = {"target": "gpu", "precision": "fp32", **options}
        return jedic.compile(model, output=tmp_path / f"{next(names)}.jedic", **options)

    return gpu, compiled


def assert_near(found, expected):
    assert [x.classes.tolist() for x in found] == [x.classes.tolist() for x in expected]
    for one, other in zip(found, expected):
        np.testing.assert_allclose(one.boxes, other.boxes, atol=1)


def detected(bundle, inputs, **options):
    results = []
    run_bundle(bundle, inputs, writers=[Watcher(results.append)], **options)
    return [x[np.argsort(x.boxes[:, 0])] for x in results]


@pytest.mark.parametrize(
    "options", [{}, {"embed": True, "batch": 3}, {"frame_size": "64x48"}, {"cuda_graphs": False}]
)
def test_it_is_the_default_and_one_graph_serves_every_size(on_a_gpu, detector, pictures, options):
    gpu, compiled = on_a_gpu
    expected = detected(detector, pictures)
    with jedic.Pipeline(compiled(**options)) as pipeline:
        before = gpu.counts.copy()
        assert_near(detected(pipeline, pictures), expected)

    new, batches = gpu.counts - before, -(-len(expected) // options.get("batch", 1))
    assert new["region kernel"] == batches + 1  # once for its check
    assert new["cudaGraphLaunch"] == batches * options.get("cuda_graphs", True)
    assert new["cudaStreamBeginCapture"] == 0


@needs_a_compiler
def test_it_fills_a_dla_stage_too_and_a_jetson_copies_no_frame(
    machines, pictures, detector, tmp_path
):
    gpu = machines.jetson().gpu
    bundle = jedic.compile("zoo:shapes", split="dla", exact=True, output=tmp_path / "a.jedic")
    expected = detected(detector, pictures)
    assert [*map(len, detected(bundle, pictures))] == [*map(len, expected)]
    assert gpu.counts["region"] >= len(expected)


def frame_uploads(gpu, monkeypatch, nbytes):
    sizes, copy = [], gpu.copy
    monkeypatch.setattr(gpu, "copy", lambda *x: sizes.append(x[2]) or copy(*x))
    return lambda: sizes.count(nbytes)


def test_a_frame_is_uploaded_once_for_its_tiles_and_crops(on_a_gpu, pictures, monkeypatch):
    gpu, compiled = on_a_gpu
    file, bundle = min(pictures.glob("*.jpg")), compiled(batch=2, app_options={"decode": "full"})
    uploads = frame_uploads(gpu, monkeypatch, cv2.imread(str(file)).nbytes)
    monkeypatch.setattr(Preprocessor, "_visible", _only_for_the_check(Preprocessor._visible))

    (found,) = detected(bundle, file, tile=True, then=bundle)

    assert uploads() == 1
    assert len(found) == len(found.then) > 0


def test_crops_outlive_the_pipeline_that_uploaded_their_frame(on_a_gpu, pictures):
    _, compiled = on_a_gpu
    bundle, image = compiled(), Image.of(cv2.imread(str(min(pictures.glob("*.jpg")))))
    with jedic.Predictor(bundle) as second:
        with jedic.Predictor(bundle) as first:
            expected = first.inference.intake.call(ImageJob(image))
        crop = image.crop(Region(image.width, image.height))
        assert_near([second.inference.intake.call(ImageJob(crop))], [expected])


@pytest.mark.parametrize("angle", [0, np.pi / 2])
@pytest.mark.parametrize("reduction", [1, 2])
def test_a_crop_of_a_crop_is_cut_from_that_crop(angle, reduction):
    pixels = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    whole = Image(pixels, 80 * reduction, 60 * reduction)
    outer = whole.crop(Region(40, 30, 70, 10, round(np.cos(angle)), round(np.sin(angle))))

    inner = outer.crop(Region(10, 8, 4, 6))

    assert (inner.width, inner.height) == (10, 8)
    top, bottom, left, right = (edge // reduction for edge in (6, 14, 4, 14))
    np.testing.assert_array_equal(inner.pixels, outer.pixels[top:bottom, left:right])
    assert np.array_equal(outer.pixels[0, 0], pixels[10 // reduction, 70 // reduction])


def _only_for_the_check(resize):
    def guarded(self, *arguments, **keywords):
        assert self.layout.width < 64, "the host has resized a picture"
        return resize(self, *arguments, **keywords)

    return guarded


def test_a_picture_in_gpu_memory_stays_there(on_a_gpu, pictures, detector, monkeypatch):
    gpu, compiled = on_a_gpu
    pixels = cv2.imread(str(min(pictures.glob("*.jpg"))))
    with closing(Heap(open_cuda())) as heap:
        picture = on_the_gpu(heap, pixels)
        picture.__cuda_array_interface__["stream"] = 2  # its producer's thread's own
        copies = frame_uploads(gpu, monkeypatch, pixels.nbytes)
        with jedic.Predictor(compiled()) as detect:
            found = detect(picture), detect.submit(picture).result()
        assert copies() == 0
        with jedic.Predictor(detector) as on_the_cpu:
            assert_near(found, [on_the_cpu(picture), on_the_cpu(pixels)])


def test_a_submitted_picture_may_be_reused_and_frames_allocate_nothing(on_a_gpu, pictures):
    gpu, compiled = on_a_gpu
    pixels = cv2.imread(str(min(pictures.glob("*.jpg"))))
    with jedic.Predictor(compiled(buffers=1)) as detect:
        count, reused = len(detect(pixels)), pixels.copy()
        future = detect.submit(reused)
        reused[...] = 0
        assert len(future.result()) == count > 0
        before = gpu.counts["cudaHostAlloc"]
        assert [len(detect(x)) for x in (reused, pixels) * 5] == [0, count] * 5
        assert gpu.counts["cudaHostAlloc"] == before


@pytest.mark.parametrize("colours", [(2, 1), (1, 1), (1, 2)], ids=["601", "709", "709, full"])
def test_a_video_reaches_the_gpu_as_yuv(
    on_a_gpu, colours, pictures, detector, tmp_path, monkeypatch
):
    gpu, compiled = on_a_gpu
    frames = [cv2.resize(cv2.imread(str(x)), (160, 120)) for x in sorted(pictures.glob("*.jpg"))]
    with av.open(str(video := tmp_path / "clip.mp4"), "w") as file:
        stream = file.add_stream("libx264", 25, options={"qp": "4"})
        stream.width, stream.height = 160, 120
        stream.codec_context.colorspace, stream.codec_context.color_range = colours
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24")))
        file.mux(stream.encode())
    expected = []
    with jedic.Predictor(detector) as on_the_cpu:
        for image in (frame.content for frame in Source(video).frames([], 1)):
            planes = np.concatenate([plane.ravel() for plane in image.raw.planes])
            by_our_factors = Image.of(planes.reshape(-1, 160), "i420", image.raw.colours).pixels
            assert np.abs(by_our_factors.astype(int) - image.pixels).max() <= 3  # FFmpeg's rounding
            found = on_the_cpu(by_our_factors)
            expected.append(found[np.argsort(found.boxes[:, 0])])
    uploads = frame_uploads(gpu, monkeypatch, 160 * 180)
    monkeypatch.setattr("jedic.apps.io.yuv._to_bgr", None)

    assert_near(detected(compiled(), video), expected)
    assert uploads() == len(frames)


def test_spare_outputs_leave_the_device_only_for_a_crowd(on_a_gpu, pictures, detector, monkeypatch):
    gpu, compiled = on_a_gpu
    monkeypatch.setattr(import_module("jedic.apps.tasks.embedded"), "USUAL_CANDIDATES", 40)
    bundle = compiled(embed=True, batch=2)
    downloads = frame_uploads(gpu, monkeypatch, bundle.manifest.stages[0].outputs[-1].nbytes)
    detected(bundle, pictures, options={"threshold": 0.9})
    assert downloads() == 0

    options = {"threshold": 1e-7, "nms": 1}
    found, expected = (detected(x, pictures, options=options) for x in (bundle, detector))

    assert downloads() > 0
    assert [*map(len, found)] == pytest.approx([*map(len, expected)], rel=0.1)
    assert max(map(len, found)) > 40


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_without_a_sound_kernel_the_host_resizes(
    on_a_gpu, pictures, detector, monkeypatch, caplog, fault
):
    _, compiled = on_a_gpu
    wrong = make_nvrtc(lambda source: source.replace(b"2 - c : c", b"c : 2 - c"))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", wrong if fault == "wrong" else None)

    assert_near(detected(compiled(), pictures), detected(detector, pictures))
    assert caplog.text.count("resized on the CPU") == 1


def test_an_antialiased_resize_stays_on_the_host(on_a_gpu, pictures, caplog):
    gpu, compiled = on_a_gpu
    assert sum(map(len, detected(compiled(), pictures, options={"interpolation": "area"}))) > 7
    assert (gpu.counts["region"], caplog.text) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Yolo-Fastest", "yolox_nano", "YOLOv8n", "YOLOv8n-seg", "YOLO11n-pose"]
)
def test_trained_models_score_as_on_the_hosts_path(on_a_gpu, data, monkeypatch, name):
    gpu, compiled = on_a_gpu
    graph, coco = jedic.load(data / MODELS[name].path), data / "coco"
    if is_quantized(graph):
        dequantize(graph)
    labels = coco / f"{MODELS[name].labels}_val2017.json"
    with jedic.Pipeline(compiled(graph, verify=False)) as pipeline:
        found = run_bundle(pipeline, coco / "val2017", annotations=labels).scores
        assert gpu.counts["region"] >= 100
        monkeypatch.setattr("jedic.apps.inference.trusted_kernel", lambda *_: None)
        expected = run_bundle(pipeline, coco / "val2017", annotations=labels).scores

    measures = [key for key in expected if key.endswith("AP")]
    print({key: (round(found[key], 4), round(expected[key], 4)) for key in measures})
    assert max(abs(found[key] - expected[key]) for key in measures) <= 0.002
