"""Export two trained models from huggingface.co to ONNX. Needs torch, transformers and onnx.

Both were saved with timm's ResNet, which needs torchvision. transformers has the same network
under other names, so the weights are renamed instead.
"""

import re

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

RENAMES = [
    (r"^conv1\.", "embedder.embedder.convolution."),
    (r"^bn1\.", "embedder.embedder.normalization."),
    (r"^layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda m: f".layer.{int(m[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda m: f".layer.{int(m[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
]


def load_resnet(network, weights, prefix=""):
    renamed = {}
    for key, value in weights.items():
        if key.startswith(prefix):
            key = key[len(prefix) :]
            for pattern, replacement in RENAMES:
                key = re.sub(pattern, replacement, key)
            renamed[key] = value
    missing, _ = network.load_state_dict(renamed, strict=False)
    assert not missing


def export(network, size, outputs, path):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, pixel_values):
            result = self.network(pixel_values)
            return tuple(result[name] for name in outputs)

    with torch.no_grad():
        torch.onnx.export(
            Plain().eval(),
            (torch.zeros(1, 3, *size),),
            path,
            input_names=["pixel_values"],
            output_names=outputs,
            opset_version=17,
            dynamo=False,
        )
    return path


def resnet18(path):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    network = transformers.ResNetForImageClassification(config)
    load_resnet(network.resnet, weights)
    network.classifier[1].load_state_dict({key: weights[f"fc.{key}"] for key in ("weight", "bias")})
    return export(network, (224, 224), ["logits"], path)


def detr(path):
    name = "facebook/detr-resnet-50"
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    network = transformers.DetrForObjectDetection.from_pretrained(
        name, config=config, attn_implementation="eager"
    )
    resnet = next(m for m in network.modules() if isinstance(m, transformers.ResNetBackbone))
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    load_resnet(resnet, weights, "model.backbone.conv_encoder.model.")
    return export(network, (480, 640), ["logits", "pred_boxes"], path)
