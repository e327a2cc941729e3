"""Pre-processing is read, known or asked for, and never guessed."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import PIL.Image
import pytest

import jedic
from jedic import InputError
from jedic.apps.tasks.preprocessing import IMAGENET, PRESETS
from jedic.apps.tasks.storing import task_of
from tests.apps.forms import FORMS, Form, table
from tests.graphs import kernel, noise, parse, save

PHOTO = cv2.resize((abs(noise(30, 41, 3)) * 99).astype(np.uint8), (83, 60))
VIT = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 16}
PETS = {
    "architectures": ["ViTForImageClassification"],
    "model_type": "vit",
    "id2label": {"2": "emu", "0": "cat", "1": "dog"},
}
TIMM = {
    "architecture": "resnet18",
    "num_classes": 3,
    "label_names": ["n01", "n02", "n03"],
    "label_descriptions": {"n01": "cat", "n02": "dog", "n03": "emu"},
    "pretrained_cfg": {"input_size": [3, 16, 16], "crop_pct": 0.8, **IMAGENET},
}


def classifier(classes=3, side=16):
    body = "c = Conv(x, w) y = Flatten(c)"
    return parse(f"float[1, 3, {side}, {side}] x", body, w=kernel(classes, 3, 16, 16))


def copier(shape="1, 3, 16, 16"):
    return parse(f"float[{shape}] x", "y = Identity(x)")


@pytest.fixture
def folder(tmp_path):
    """Write a model with these files beside it, and return its path."""

    def write(model, processor=None, config=None, name="m.onnx"):
        for file, document in {"preprocessor_config": processor, "config": config}.items():
            if document is not None:
                text = document if isinstance(document, str) else json.dumps(document)
                (tmp_path / f"{file}.json").write_text(text)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        return save(model, tmp_path / name)

    return write


def compiled(model, **options):
    output = Path(getattr(model, "parent", ".")) / "m.jedic"
    return jedic.compile(model, **{"target": "cpu", "output": output, **options})


def predicted(bundle, **options):
    with jedic.Predictor(bundle, **options) as predict:
        return predict(PHOTO)


def by_pillow(size, resample, corner=(0, 0), mean=0.5, std=0.5):
    picture = PIL.Image.fromarray(PHOTO[..., ::-1]).resize(size, resample)
    pixels = np.asarray(picture)[corner[1] :, corner[0] :][:16, :16] / 255
    return ((pixels - mean) / std).transpose(2, 0, 1)


def assert_input(bundle, expected):
    np.testing.assert_allclose(predicted(bundle).arrays["y"][0], expected, atol=0.02)


LEVELS = {"mean": IMAGENET["mean"], "std": IMAGENET["std"]}
NORMALIZED = {"image_mean": IMAGENET["mean"], "image_std": IMAGENET["std"]}


@pytest.mark.parametrize("ends", [{}, {"embed": True}, {"frame_size": "83x60"}])
@pytest.mark.parametrize(
    ("processor", "config", "expected"),
    [
        (VIT, None, by_pillow((16, 16), 2)),
        ({**VIT, "crop_size": 12}, {**PETS, "architectures": []}, by_pillow((16, 16), 2)),
        (
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16, **NORMALIZED},
            None,
            by_pillow((24, 18), 3, (4, 1), **LEVELS),
        ),
        (
            {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}, **NORMALIZED},
            {"architectures": ["Dinov2Model"], "model_type": "dinov2"},
            by_pillow((27, 20), 3, (5, 2), **LEVELS),
        ),
        (
            {"image_processor_type": "DeiTImageProcessorFast", "size": 20, "crop_size": 16},
            None,
            by_pillow((20, 20), 3, (2, 2)),
        ),
        (
            {**VIT, "feature_extractor_type": "MobileViTFeatureExtractor", "do_flip_channels": 1},
            None,
            by_pillow((16, 16), 3, mean=0, std=1)[::-1],
        ),
        (None, TIMM, by_pillow((27, 20), 3, (6, 2), **LEVELS)),
    ],
    ids=["ViT", "ViT never crops", "ConvNeXt", "DINOv2", "DeiT", "MobileViT", "timm"],
)
def test_the_files_beside_a_model_give_its_librarys_input(
    folder, processor, config, expected, ends
):
    assert_input(compiled(folder(copier(), processor, config), **ends), expected)


@pytest.mark.parametrize(("processor", "config"), [(VIT, PETS), (None, TIMM)])
@pytest.mark.parametrize("name", ["m.onnx", "onnx/model.onnx"])
def test_they_give_the_task_and_its_names(folder, processor, config, name):
    task = task_of(compiled(folder(classifier(), processor, config, name)).manifest)
    assert (task.name, task.names, task.is_settled) == ("classify", ("cat", "dog", "emu"), True)


def test_they_fix_an_open_size_and_survive_an_edit_and_a_move(folder, tmp_path):
    graph = jedic.load(folder(copier("n, c, h, w"), VIT))
    (tmp_path / "elsewhere").mkdir()
    graph.copy().save(saved := tmp_path / "elsewhere/m.onnx")
    assert_input(compiled(saved), by_pillow((16, 16), 2))


def test_a_model_that_was_exported_larger_is_cropped_in_proportion(folder):
    tested = {"test_input_size": [3, 24, 24], "test_crop_pct": 1.0}
    config = {**TIMM, "pretrained_cfg": {**TIMM["pretrained_cfg"], **tested}}
    bundles = (compiled(folder(copier(f"1, 3, {n}, {n}"), None, config)) for n in (32, 24))
    assert [task_of(x.manifest).preprocessing.crop_base for x in bundles] == [40, 24]


def test_a_multi_label_classifier_has_a_sigmoid_for_each_class(folder):
    config = {**PETS, "problem_type": "multi_label_classification"}
    ranking = predicted(compiled(folder(classifier(), VIT, config)))
    logits = kernel(3, 3, 16, 16).reshape(3, -1) @ by_pillow((16, 16), 2).ravel()
    np.testing.assert_allclose(ranking.scores, np.sort(1 / (1 + np.exp(-logits)))[::-1], atol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "app", "activation"),
    [
        ("detr", "detr", "softmax"),
        ("deformable_detr", "detr", "sigmoid"),
        ("d_fine", "rtdetr", "sigmoid"),
    ],
)
def test_the_configuration_tells_the_detrs_apart(folder, model_type, app, activation):
    model = Form("", {"a": noise(1, 9, 3), "b": table(9, [0.5] * 4)}).model()
    config = {"architectures": ["XForObjectDetection"], "model_type": model_type}
    task = task_of(compiled(folder(model, {"size": 64}, config)).manifest)
    assert (task.name, task.decoder.activation) == (app, activation)
    assert task.preprocessing.mean == (IMAGENET["mean"] if app == "detr" else (0, 0, 0))


@pytest.mark.parametrize("form", ["detect", "YOLOX, decoded"])
def test_a_yolo_beside_another_models_files_keeps_its_own_ways(folder, form):
    alone = task_of(compiled(folder(FORMS[form].model())).manifest)
    assert task_of(compiled(folder(FORMS[form].model(), VIT, PETS)).manifest) == alone


def test_a_model_that_normalises_by_itself_takes_only_the_files_sizes(folder):
    model = parse("float[1, 3, 16, 16] x", "d = Sub(x, half) y = Div(d, half)", half=0.5)
    assert_input(compiled(folder(model, VIT)), by_pillow((16, 16), 2))


def test_ultralytics_classifiers_are_antialiased(folder):
    model = classifier()
    onnx.helper.set_model_props(model, {"task": "classify", "names": "['a', 'b', 'c']"})
    task = task_of(compiled(folder(model)).manifest)
    assert (task.preprocessing.interpolation, task.preprocessing.crop_base) == (
        "pillow-bilinear",
        16,
    )


@pytest.mark.parametrize("name", PRESETS)
def test_each_name_gives_its_levels(folder, name):
    right = {
        "imagenet": (102 / 255 - 0.485) / 0.229,
        "inception": 102 / 127.5 - 1,
        "clip": (102 / 255 - 0.48145466) / 0.26862954,
        "unit": 0.4,
        "bytes": 102,
    }
    with jedic.Predictor(compiled(folder(copier(), VIT), preprocess=name.upper())) as predict:
        assert predict(np.full_like(PHOTO, 102)).vector[0] == pytest.approx(right[name], rel=1e-5)


def test_without_any_of_it_the_bundle_is_written_and_pictures_stop(cli, folder, tmp_path):
    model = folder(classifier(1000))
    cv2.imwrite("photo.png", PHOTO)
    np.save("ready.npy", noise(1, 3, 16, 16))

    assert "Pre-processing: unknown" in cli("compile", model, "--target", "cpu").out
    cli("run", "m.jedic", "ready.npy")
    cli("bench", "m.jedic", "--seconds", "0.05", "--warm-up", "0")
    for command in (
        ["run", "m.jedic", "photo.png"],
        ["export", "deepstream", "m.jedic", "-o", "exported"],
        ["compile", model, "--embed"],
        ["compile", model, "--target", "orin", "--precision", "int8", "--calibration", "photo.png"],
    ):
        assert "imagenet, inception, clip, unit, bytes" in cli(*command, status=2).err

    cli("run", "m.jedic", "photo.png", "--preprocess", "imagenet", "-r", "late.jsonl")
    cli("compile", model, "--target", "cpu", "--preprocess", "imagenet")
    cli("run", "m.jedic", "photo.png", "-r", "early.jsonl")
    assert Path("late.jsonl").read_text() == Path("early.jsonl").read_text()


def test_one_level_settles_it_and_the_others_stay_neutral(folder):
    task = task_of(compiled(folder(classifier(1000)), app_options={"mean": 0.5}).manifest)
    assert (task.is_settled, task.preprocessing.std) == (True, (1, 1, 1))


def test_calibrating_a_model_without_an_application_asks_too(folder):
    model = folder(parse("float[1, 3, 16, 16] x", "y = Conv(x, w)", w=kernel(4, 3, 1, 1)))
    options = {"target": "orin", "precision": "int8", "calibration": [PHOTO]}
    with pytest.raises(InputError, match="--preprocess"):
        compiled(model, **options)
    assert compiled(model, preprocess="unit", **options).manifest.application_name == "features"


def test_another_application_keeps_what_was_read(folder):
    found = predicted(compiled(folder(classifier(), VIT, PETS)), app="features")
    expected = kernel(3, 3, 16, 16).reshape(3, -1) @ by_pillow((16, 16), 2).ravel()
    np.testing.assert_allclose(found.vector, expected, atol=5e-3)


@pytest.mark.parametrize("named", ["", "preprocessor_config.json", "config.json", None])
def test_a_recipe_holds_what_was_read(folder, tmp_path, named):
    model = folder(classifier(), VIT, PETS)
    (tmp_path / "elsewhere").mkdir()
    moved = Path(shutil.copy(model, tmp_path / "elsewhere"))
    first = compiled(model) if named is None else compiled(moved, preprocess=tmp_path / named)
    task, recipe = task_of(first.manifest), first.path / "recipe.yaml"

    assert task.names == ("cat", "dog", "emu")
    assert str(tmp_path) not in recipe.read_text() + (first.path / "manifest.json").read_text()
    again = task_of(compiled(moved, recipe=recipe, output=tmp_path / "again").manifest)
    assert again.options == task.options
    changed = compiled(moved, recipe=recipe, preprocess="bytes", output=tmp_path / "changed")
    assert task_of(changed.manifest).preprocessing.scale == 1


@pytest.mark.parametrize("flags", [{}, {"preprocess": "clip"}, {"app_options": {"mean": 0.3}}])
def test_a_recipe_holds_what_flags_left_of_the_files(folder, tmp_path, flags):
    first = compiled(model := folder(copier("n, 3, h, w"), VIT), **flags)
    (tmp_path / "preprocessor_config.json").unlink()

    again = compiled(model, recipe=first.path / "recipe.yaml", batch=2, output=tmp_path / "again")

    assert task_of(again.manifest).options == task_of(first.manifest).options
    assert again.manifest.inputs[0].shape == (2, 3, 16, 16)


def test_a_named_file_fixes_an_open_size_too(folder, tmp_path):
    (named := tmp_path / "elsewhere.json").write_text(json.dumps(VIT))
    assert_input(compiled(folder(copier("n, c, h, w")), preprocess=named), by_pillow((16, 16), 2))


def test_a_timm_model_without_a_head_gives_features(folder):
    config = {"architecture": "vit", "num_classes": 0, "pretrained_cfg": TIMM["pretrained_cfg"]}
    assert compiled(folder(classifier(), None, config)).manifest.application_name == "features"


def test_whole_numbers_are_not_said_to_be_scaled(folder):
    model = parse("uint8[1, 3, 16, 16] x", "y = Cast <to = 1> (x)")
    task = task_of(compiled(folder(model), preprocess="imagenet").manifest)
    assert "RGB, x (an input of whole numbers" in task.describe()


@pytest.mark.parametrize(
    ("processor", "config", "cause"),
    [
        ({**VIT, "do_pad": True}, None, "asks for do_pad"),
        ({**VIT, "do_thumbnail": True}, None, "asks for do_thumbnail"),
        ({**VIT, "crop_size": 12}, None, "no do_center_crop"),
        ({"size": 16}, None, "gives no image_mean"),
        (None, PETS, "preprocessor_config.json is not beside config.json"),
        (
            None,
            {**TIMM, "pretrained_cfg": {**TIMM["pretrained_cfg"], "crop_mode": "border"}},
            "border",
        ),
    ],
)
def test_a_file_that_cannot_be_followed_is_named_as_the_cause(folder, processor, config, cause):
    bundle = compiled(folder(classifier(), processor, config), app="classify")
    with pytest.raises(InputError, match=cause):
        predicted(bundle)


@pytest.mark.parametrize(
    "processor",
    ['{"size": 16', "[]", {**VIT, "image_std": [0, 0, 0]}, {**VIT, "image_mean": [1, 2]}, "<html>"],
)
def test_a_damaged_file_is_named(folder, processor):
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        compiled(folder(classifier(), processor))


@pytest.mark.parametrize("config", ["not JSON at all", {"port": 80}, "[1]"])
def test_another_programs_config_json_is_left_alone(folder, config):
    assert compiled(folder(classifier(), None, config)).manifest.application_name == "tensors"


def test_a_misspelt_name_gets_a_suggestion(folder):
    with pytest.raises(InputError, match="Did you mean imagenet"):
        compiled(folder(classifier()), preprocess="imagnet")
