"""Export trained models from huggingface.co as their users do, with their libraries' own files."""

import shutil

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

EXPORTERS = ("torchscript", "dynamo")


def export(network, size, folder, exporter, **options):
    """No input or output is named: nothing but the configuration says what they are."""
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.onnx.export(
            network.eval(),
            (torch.rand(1, 3, *size),),
            folder / "model.onnx",
            dynamo=exporter == "dynamo",
            **options,
        )
    return folder / "model.onnx"


def from_transformers(name):
    """Return the network, in the class that its configuration names, and its processor."""
    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    network = getattr(transformers, architecture).from_pretrained(name)
    return network.eval(), transformers.AutoImageProcessor.from_pretrained(name)


def from_timm(name):
    network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    return network, timm.data.create_transform(**timm.data.resolve_model_data_config(network))


def copy_configuration(name, folder):
    files = ["config.json"] + ["preprocessor_config.json"] * (not name.startswith("timm/"))
    for file in files:
        shutil.copyfile(hf_hub_download(name, file), folder / file)
