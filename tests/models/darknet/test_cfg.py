"""Cfgs as people save them, and those that must be refused."""

import contextlib
import random
import re
import tracemalloc

import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.models.darknet import load_darknet
from tests.models.darknet.mutation import mutate
from tests.models.darknet.naive import Naive

NET = "[net]\nchannels=4\nheight=8\nwidth=8\n[convolutional]\nfilters=4\n"  # six lines


def sample():
    net = Naive(4, 8, 8).conv(16, 3, pad=1, batch_normalize=1, activation="leaky")
    net.add("maxpool", size=2, stride=2).add("upsample", stride=2).add("route", layers=(-1, 0))
    return net.conv(21).add("yolo", classes=2, num=3, mask=(0, 1, 2), anchors=[*range(1, 7)])


@pytest.fixture
def shapes_of(tmp_path):
    def read(text):
        (tmp_path / "x.cfg").write_text(text, encoding="utf-8")
        return load_darknet(tmp_path / "x.cfg", shapes_only=True)

    return read


UNTIDY = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: ("# réseau\n" + text).encode("cp1252"),
    "no blank lines or final newline": lambda text: text.replace("\n\n", "\n").strip().encode(),
    "spaces": lambda text: re.sub(r"([=,\[\]])", " \\1\t\u00a0", text).encode(),
    "capitals": lambda text: text.upper().encode(),
    "trailing comments": lambda text: text.replace("\n", " #(2+5)*3\n").encode(),
    "semicolons": lambda text: text.replace("\n", ";\n; filters=9\n").encode(),
    "rules": lambda text: text.replace("\n\n", "\n------\n").encode(),
    "trailing commas": lambda text: text.replace("5,6", "5,6,").encode(),
    "whole floats": lambda text: text.replace("=21", "=+21.0").encode(),
    "quotes": lambda text: re.sub("=(.*)", r'="\1"', text).encode(),
    "short names": lambda text: re.sub(r"\[(conv|max)\w+", r"[\1", text).encode(),
}


@pytest.mark.parametrize("form", UNTIDY)
def test_an_untidy_cfg_gives_the_same_graph(tmp_path, form):
    folder = tmp_path / "мои сети 模型"
    folder.mkdir()
    cfg = sample().save(folder)
    jedic.load(cfg).save(folder / "tidy.onnx")
    cfg.write_bytes(UNTIDY[form](cfg.read_text()))
    jedic.load(cfg).save(folder / "untidy.onnx")
    assert (folder / "untidy.onnx").read_bytes() == (folder / "tidy.onnx").read_bytes()


def test_the_first_of_a_repeated_key_counts_and_the_other_is_named(shapes_of, caplog):
    assert shapes_of(NET + "filters=9\n").outputs[0].shape == [1, 4, 8, 8]
    assert "line 6: filters is set again on line 7" in caplog.text


def test_keys_for_training_pass_in_silence(shapes_of, caplog):
    net = NET.replace("[net]", "[net]\nmosaic=1\nsteps=10,20\nlearning_rate=.001\nB1=.9")
    shapes_of(net + "stopbackward=1\nxnor=0\nassisted_excitation=4\n[dropout]\ndropblock=1")
    assert not caplog.text


def test_keys_that_darknet_passes_over_are_named(shapes_of, caplog):
    graph = shapes_of(NET.replace("[net]", "[net]\nletterbox=1") + "[maxpool]\nstride=2\npad=1")
    assert graph.outputs[0].shape == [1, 4, 4, 4]
    assert re.search("line 2: .* letterbox.* Did you mean letter_box", caplog.text)
    assert "line 10: [maxpool] has no key pad" in caplog.text


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        *((f"[{kind}]", rf"line 7: \[{kind}\] is a recurrent") for kind in ("lstm", "crnn", "rnn")),
        ("[select_channels]", r"line 7: \[select_channels\] is not supported"),
        ("[convolutonal]", "Did you mean convolutional"),
        ("[net]", "line 7: .* may only open"),
        *(
            (f"{key}=1", rf"line 7: \[convolutional\] {key}=1 changes the result")
            for key in ("xnor", "binary", "coordconv", "dontload", "dontloadscales")
        ),
        ("[maxpool]\nmaxpool_zero_nonmax=1", "line 8: .*maxpool_zero_nonmax=1 changes"),
        ("[softmax]\ntree=data/9k.tree", "line 8: .*tree=data/9k.tree changes"),
        ("[shortcut]\nfrom=0\nalpha=.5", "line 9: .*alpha=.5 changes"),
        ("[conv]\nfilters=6\n[region]\nclasses=1\nclassfix=-1", "line 11: .*classfix=-1 changes"),
        ("[conv]\nfilters=10\n[Gaussian_yolo]\nclasses=1\nyolo_point=left_top", "line 11: .*point"),
        ("[conv]\nfilters=10\n[Gaussian_yolo]\nclasses=1\nnms_kind=cornersnms", "line 11: .*kind"),
        ("strid=2", "line 7: .*strid=2 is not one of darknet's keys.*Did you mean stride"),
        ("activation=leakyrelu", "line 7: unknown activation.*Did you mean leaky"),
        ("size 3", "line 7: expected .section. or key=value, but found 'size 3'"),
        ("size=", "line 7: .* is not a number"),
        ("size=3x3", "line 7: .*size=3x3 is not a number"),
        ("size=1.5", "line 7: .* must be whole"),
        ("stride=0", "line 7: .* must be whole, from 1"),
        ("[upsample]\nscale=1,5", "line 8: .* one number.*decimal takes a point"),
        ("size=9", r"line 5: .*\(layer 0\) cannot take 4x8x8: .* 9x9 window"),
        ("groups=3", "3 groups must divide"),
        ("size=3\ndilation=2", "line 8: .*dilation=2 needs an odd size and pad=1"),
        ("[conv]\nshare_index=0", "line 8: .* must name a convolution with the same"),
        ("[route]", r"line 7: \[route\] needs layers"),
        ("[route]\nlayers=1", "line 8: .* does not come before"),
        ("[route]\nlayers=-2", "line 8: .* does not come before"),
        ("[route]\nlayers=0\ngroups=2\ngroup_id=2", "line 10: .* below groups=2"),
        ("[upsample]\n[route]\nlayers=0,1", "line 8: .*4x8x8 and 4x16x16"),
        ("[upsample]\n[shortcut]\nfrom=0,1", "line 8: .*heights and widths differ"),
        ("[conv]\n[sam]\nfrom=0", "line 8: .*shapes differ"),
        ("[conv]\n[scale_channels]\nfrom=0", "one factor for each channel"),
        ("[maxpool]\nsize=2\npadding=4", "line 9: .* nothing but padding"),
        ("[reorg]\nstride=3", "multiples of 3"),
        ("[yolo]\nclasses=2\nnum=3", r"3 x \(2 \+ 5\) = 21.*Set filters=21"),
        ("[conv]\nfilters=6\n[yolo]\nclasses=1\nmask=1", "line 11: .* beyond num=1"),
        ("[conv]\nfilters=6\n[yolo]\nclasses=1\nanchors=4", "line 11: .* 1 anchors need 2"),
        ("[conv]\nfilters=6\n[yolo]\nclasses=1\nanchors=4 5", "line 11: .* joined by commas"),
        ("[conv]\nfilters=6\n[yolo]\nclasses=1\n[maxpool]", "line 11: .* reads layer 2, a head"),
    ],
)
def test_faults_are_refused_by_name_and_line(shapes_of, rest, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        shapes_of(NET + rest)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"must open with \[net\]"),
        ("[convolutional]\nfilters=1", r"line 1: a darknet cfg must open with \[net\]"),
        ("[net]\nheight=8\nwidth=8\n[conv]", "needs channels"),
        ("[net]\nheight=8\nwidth=8\nchannels=3", "no layer that computes"),
        ("\n<!DOCTYPE html>\n<html>[net]", "is a web page"),
        ("classes=80\ntrain=train.txt", r"line 1: expected \[net\]"),
        ('# mine\nconfigs =\n{\n instance_num = "1";\n}', "JEDI configuration.*jedic run -c"),
    ],
)
def test_other_files_are_recognised(shapes_of, text, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        shapes_of(text)


@pytest.mark.parametrize(
    "text",
    [
        NET + "[conv]\nfilters=2000000000",
        NET + "[conv]\nfilters=100000000",
        NET + "[conv]\nsize=2000000000\npad=1",
        NET + "[conv]\npadding=2000000000",
        NET + "[connected]\noutput=2000000000",
        NET + "[upsample]\nstride=2000000000",
        NET + "[implicit]\nfilters=2000000000\natoms=2",
        NET + "[local]\nfilters=100000000",
        NET + "[conv]\nfilters=1000000\n[lrn]",
        NET + "[conv]\nfilters=30000000\nantialiasing=1",
        NET + "[conv]\nfilters=6\n[yolo]\nclasses=1\nmask=0\nnum=2000000000",
        NET.replace("=8", "=2000000000"),
    ],
)
def test_huge_sizes_are_refused_before_anything_is_allocated(tmp_path, text):
    cfg = Naive(4, 8, 8).conv(4).save(tmp_path)
    cfg.write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            jedic.load(cfg)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_the_input_shape_replaces_the_size_but_not_the_channels(tmp_path):
    cfg = sample().save(tmp_path)
    assert jedic.load(cfg, input_shape="3x4x6x10").outputs[0].shape == [3, 21, 6, 10]
    with pytest.raises(InputError, match="such as 1x4x8x8"):
        jedic.load(cfg, input_shape="1x8x8x3")


def test_a_damaged_cfg_is_refused_or_gives_a_graph_that_runs(shapes_of):
    net = sample().add("route", layers=0, groups=2, group_id=1).add("reorg", stride=2)
    net.add("lrn", size=3).add("shortcut", from_=-2, weights_type="per_channel")
    net.add("local", filters=2, size=3, stride=1, pad=1).add("sam", from_=-1)
    net.add("crop", crop_height=2, crop_width=2).add("local_avgpool", size=2, padding=1)
    net.conv(4, 3, pad=1, dilation=1, antialiasing=1, groups=2).add("softmax", groups=2)
    net.add("connected", output=6).add("region", classes=1, num=1, coords=4)
    rng, graphs = random.Random(0), []
    for _ in range(250):
        with contextlib.suppress(InputError):
            graphs.append(shapes_of(mutate(net.cfg, rng)))
    small = [g for g in graphs if all(np.prod(x.output_shape) < 1e5 for x in g.layers)]
    assert len(small) > 25
    for graph in small:
        results = graph.run({"input": np.zeros(graph.inputs[0].shape, np.float32)})
        assert [list(y.shape) for y in results.values()] == [t.shape for t in graph.outputs]
