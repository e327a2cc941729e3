"""Choose the scorer for an application and the form that its annotations are kept in."""

from __future__ import annotations

from pathlib import Path

from jedic.apps.evaluation import labels
from jedic.apps.evaluation.class_lists import is_class_list
from jedic.apps.evaluation.coco import CocoScorer, coco_files
from jedic.apps.evaluation.folders import split_of
from jedic.apps.evaluation.label_export import Export
from jedic.apps.evaluation.label_maps import LabelMapScorer, label_map_files
from jedic.apps.evaluation.scorer import Scorer
from jedic.apps.evaluation.yolo_labels import YoloScorer, yolo_files
from jedic.apps.io.listing import suffix
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.class_names import YAML
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.text import require_file

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz")
_NOT_READ = (*_ARCHIVES, ".xml", ".ndjson", ".jsonl", ".tfrecord", ".npy", ".png")


def open_scorer(annotations: StrPath, app: Application) -> Scorer:
    path = Path(annotations)
    if app.kind == "other":
        raise InputError(
            "--annotations scores detectors, classifiers and segmentation, on images, and this is "
            "none of those.",
            "Leave it out, or name an application with --app.",
        )
    if not path.is_dir():
        require_file(path, "annotations")
    choose = _of_classes if app.kind == "classification" else _of_objects
    if suffix(path) not in _NOT_READ and (scorer := choose(Export(path), app)):
        return scorer
    if app.kind == "classification":
        forms = "a folder for each class (ImageNet, in CVAT), or from Label Studio as CSV"
    else:
        forms = "COCO or YOLO" + (", or as PNG masks" if app.kind == "segmentation" else "")
    raise InputError(
        f"{path} holds no labels in a form that jedic reads for this model.",
        "Unpack it first." if suffix(path) in _ARCHIVES else f"Export them as {forms}.",
    )


def _of_objects(export: Export, app: Application) -> Scorer | None:
    path = export.path
    is_index = path.name == "obj.data" or (suffix(path) == ".txt" and split_of(path.stem))
    if not (path.is_dir() or is_class_list(path) or is_index):
        return None if suffix(path) in (".csv", ".txt") else CocoScorer(export, app, [path])
    for files in export.searches():
        maps, images = (
            label_map_files(files, export.root) if app.kind == "segmentation" else ([], [])
        )
        if maps:
            return LabelMapScorer(export, app, maps)
        if found := yolo_files(files):
            return YoloScorer(export, app, found)
        if found := coco_files(files):
            return CocoScorer(export, app, found)
        if images:
            return LabelMapScorer(export, app, images)
    return YoloScorer(export, app, []) if suffix(path) in YAML else None


def _of_classes(export: Export, app: Application) -> Scorer | None:
    path = export.path
    if suffix(path) in (".json", *YAML):
        return None
    if path.is_dir():
        files = next(export.searches())
        if lists := labels.list_files_of(files):
            return labels.ListScorer(export, app, lists)
        tables = [file for file in files if suffix(file) == ".csv" and file.parent == export.folder]
        folders = labels.class_folders(files, export.folder, app.names)
        if tables and len(set(folders.values())) < 2:
            return labels.ListScorer(export, app, tables)
        return labels.FolderScorer(export, app, folders) if folders else None
    lists = labels.list_files_of(sorted(path.parent.glob("*.txt")))
    if path.name == "synsets.txt" and any(map(labels.is_numbered, lists)):
        return labels.ListScorer(export, app, lists)
    if suffix(path) == ".csv" or path in lists or labels.is_numbered(path):
        return labels.ListScorer(export, app, [path])
    return labels.PathScorer(export, app)
