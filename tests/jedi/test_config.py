"""Reading JEDI's files, tidy and not."""

import contextlib
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from jedic import InputError
from jedic.jedi.config import read_config
from jedic.mapping import Assignment, Cut
from tests.jedi.writing import config_text
from tests.models.darknet.mutation import mutate

KEYS = {
    "devices": "GPU,DLA,DLA,GPU",
    "device_num": 3,
    "cut_points": "5,9,20",
    "dla_cores": "0,2,1,1",
    "streams": "4,6",
    "data_type": "INT8,FP16",
    "batch": 4,
    "offset": 10,
    "sample_size": 25,
    "buffer_num": 32,
    "pre_thread_num": 2,
    "batch_thread_num": 3,
    "post_thread_num": 1,
    "cfg_path": "мои сети/a b.cfg",
    "fp16_ranges": "0-3,7",
    "image_norm_mean": "0.5,0.25,0.1",
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "jedi.cfg"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [replace(settings, group=None) for settings in read_config(path)]

    return read


def test_lists_are_cut_or_padded_to_the_stages_and_counts_are_of_batches(read, caplog):
    extra = {"aux_streams": "0,1", "dla_sram_sizes": "1024,512,256", "cuda_graphs": "0"}
    (settings,) = read(config_text({**KEYS, **extra, "opencv_parallel_num": 0}))
    assert settings.stages == [
        Assignment(("gpu",), precision="int8", streams=4, aux_streams=0, cuda_graph=False),
        Assignment(("dla0", "dla1"), precision="fp16", streams=6, aux_streams=1, dla_sram=512),
        Assignment(("dla1",), precision="int8", streams=2, dla_sram=256),
    ]
    assert settings.cut_points == [5, 9, 20]
    assert (settings.first_image, settings.images, settings.buffers) == (40, 100, 32)
    assert (settings.pre_workers, settings.post_workers) == (6, 1)
    assert settings.paths == {"cfg_path": Path("мои сети/a b.cfg")}
    assert settings.ranges["fp16_ranges"] == [range(4), range(7, 8)]
    assert not caplog.text


def test_few_buffers_still_keep_every_stage_busy(read):
    (settings,) = read(config_text({**KEYS, "buffer_num": 1}))
    assert settings.buffers == 3 + 2


def test_a_dla_stage_is_never_fp32(read):
    (settings,) = read(config_text({**KEYS, "data_type": "FP32"}))
    assert [stage.precision for stage in settings.stages] == ["fp32", "fp16", "fp16"]


def test_cuts_may_be_written_our_way(read):
    (settings,) = read(config_text({**KEYS, "cut_points": "layer3, tensor:/a/b:0"}))
    assert settings.cut_points == [Cut(layer=3), Cut(tensor="/a/b:0")]


def test_only_the_first_instance_num_groups_are_read(read):
    text = config_text(KEYS, {"devices": "TPU"}).replace('_num = "2"\n', '_num = "1"\n')
    assert len(read(text)) == 1


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {"resize": "stretch", "mean": 0, "std": 1}),
        ({"image_preprocessing": "letterbox"}, {"resize": "letterbox", "pad": 127, "std": 1}),
        ({"image_preprocessing": "resize_crop"}, {"resize": "crop", "mean": 127, "std": 128}),
        (
            {
                "image_preprocessing": "resize_crop_norm",
                "crop_base_size": 248,
                "resize_interpolation": "opencv_area",
                "image_norm_std": "1,2,3",
            },
            {
                "resize": "stretch-crop",
                "crop_base": 248,
                "interpolation": "area",
                "mean": (0.485, 0.456, 0.406),
                "std": (1, 2, 3),
            },
        ),
    ],
)
def test_a_classifiers_preprocessing(read, keys, options):
    base = {"app_type": "ImageClsOnnxApplication", "onnx_file_path": "x.onnx", "devices": "GPU"}
    (settings,) = read(config_text({**base, **keys}))
    assert (settings.app, settings.is_onnx) == ("classify", True)
    assert options.items() <= settings.image_options.items()


def test_a_key_without_a_counterpart_gets_a_warning(read, caplog):
    keys = {"bufer_num": 2, "quantized_onnx_file_path": "q.onnx", "image_label_path": "x"}
    read(config_text({**keys, "devices": "GPU"}))
    assert re.search("line 5: bufer_num .* Did you mean buffer_num", caplog.text)
    assert re.search("line 6: quantized_onnx_file_path has no counterpart", caplog.text)
    assert re.search("line 7: image_label_path .* no longer reads", caplog.text)


UNTIDY = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no semicolons": lambda text: text.replace(";", "").strip(),
    "comments": lambda text: text.replace("\n", ' # "a" {\n\n// b\n/* c */'),
    "spaces": lambda text: text.replace(",", " , ").replace('= "', '=\t" ').replace('";', ' " ;'),
    "capital keys": lambda text: re.sub(r"\w+ =", lambda key: key[0].upper(), text),
    "small values": str.lower,
    "bare numbers": lambda text: re.sub(r'"([0-9]+)"', r"\1", text),
    "arrays": lambda text: text.replace('"5,9,20"', "[5, 9, 20]"),
    "trailing commas": lambda text: text.replace('20"', '20,"').replace("}\n)", "},\n)"),
    "a line twice": lambda text: text.replace("\tbatch =", '\tbatch = "4"\n\tbatch ='),
}


@pytest.mark.parametrize("form", UNTIDY)
def test_an_untidy_file_reads_the_same(read, form):
    assert read(UNTIDY[form](config_text(KEYS))) == read(config_text(KEYS))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"devices": "GPU,DAL,GPU"}, "line 5: unknown item of devices 'DAL'.*Did you mean DLA"),
        ({"devices": "GPU,DLA"}, "line 5: devices has 2 item.*3 stages"),
        ({"devices": None, "device": "GPU"}, "line 4: devices is missing.*Is it device"),
        ({"cut_points": "5"}, "line 7: cut_points has 1 item"),
        ({"cut_points": "9,5,20"}, "line 7: cut_points must rise"),
        ({"cut_points": "5,-9,20"}, "line 7: cut_points cannot hold '-9'"),
        ({"data_type": "INT4"}, "line 10: unknown item of data_type"),
        ({"streams": "0"}, "line 9: an item of streams cannot be '0'"),
        ({"batch": "2000000000"}, "line 11: batch cannot be"),
        ({"sample_size": "4,952"}, "line 13: sample_size cannot be"),
        ({"fp16_ranges": "3-1"}, "line 19: fp16_ranges cannot hold"),
        ({"image_norm_mean": "1,2"}, "line 20: image_norm_mean must be 3 numbers"),
        ({"threshold": "0,5"}, "line 21: threshold must be one number"),
        ({"app_type": "YoloAplication"}, "line 21: .*Did you mean YoloApplication"),
        ({"app_type": "os:system"}, "line 21: unknown app_type"),
        ({"target": "orn"}, "line 21: .*Did you mean orin"),
    ],
)
def test_a_bad_value_is_named_with_its_line(read, keys, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read(config_text({**KEYS, **keys}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "# v4\n[net]\nwidth=416", "is a darknet cfg.*jedic compile"),
        (lambda text: "", "it has no configs"),
        (lambda text: text[:-4], "ends before"),
        (lambda text: text.replace('"4,6"', "\u201c4,6\u201d"), "line 9: .*straight quotes"),
        (lambda text: text.replace("offset", "batch"), "line 12: batch is set again.*line 11"),
        (lambda text: text.replace('"1"\n', '"2"\n'), "line 2: instance_num is 2, but .* holds 1"),
        (lambda text: "configs = " + "(" * 5000, "not in libconfig's syntax"),
        (lambda text: 'configs = { instances = ("a") }', "instances must hold settings"),
    ],
)
def test_a_bad_file_is_explained(read, change, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read(change(config_text(KEYS)))


def test_a_damaged_file_is_refused_or_gives_usable_stages(read):
    rng, readings = random.Random(0), []
    for _ in range(400):
        with contextlib.suppress(InputError):
            readings += read(mutate(config_text(KEYS), rng))
    assert len(readings) > 50
    for settings in readings:
        assert len(settings.stages) - len(settings.cut_points) in (0, 1)
        assert min(settings.batch, *(stage.streams for stage in settings.stages)) >= 1


def test_all_of_jedis_own_files_load(data, caplog):
    paths = sorted((data / "jedi/configs").rglob("*.cfg"))
    loaded = {path.stem: read_config(path) for path in paths}
    assert [len(instances) for instances in loaded.values()] == [1] * 16
    ignored = set(re.findall(r"(\w+) has no counterpart", caplog.text))
    assert ignored == {"calib_image_label_path", "quantized_onnx_file_path"}
    assert loaded["onnx_detr"][0].stages == [Assignment(("gpu",), precision="int8", streams=1)]
    assert loaded["yolov9_c_relu_fps"][0].app == "end2end"
