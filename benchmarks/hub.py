"""Export trained models from huggingface.co as their users do, with their libraries' own files."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download


def from_the_hub(name: str) -> tuple[Any, Any]:
    """Return the network, and what prepares its pictures."""
    if name.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        return network, timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    network = getattr(transformers, architecture).from_pretrained(name).eval()
    return network, transformers.AutoImageProcessor.from_pretrained(name)


def export(name: str, network: Any, size: tuple[int, int], folder: Path, exporter: str) -> Path:
    """No input or output is named: nothing but the configuration says what they are."""
    for file in ["config.json"] + ["preprocessor_config.json"] * (not name.startswith("timm/")):
        shutil.copyfile(hf_hub_download(name, file), folder / file)
    with torch.no_grad():
        pixels = torch.rand(1, 3, *size)
        torch.onnx.export(
            network, (pixels,), folder / "model.onnx", dynamo=exporter == "dynamo", verbose=False
        )
    return folder / "model.onnx"
