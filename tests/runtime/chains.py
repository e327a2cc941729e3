"""Bundles whose stages compute `2 * sum(inputs) + 1`, and back ends that run them.

They are written directly, so the runtime's tests need no compiler.
"""

import random
import time

import numpy as np
import onnx
from onnx import helper

from jedic.backends import Backend, Built, CudaProgram, HostProgram
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, Stage, TensorSpec, plan_kinds
from jedic.bundle.plans import Layout, Plan


def chain(path, split, *, shape=(1, 4), streams=2, loadables=1, **fields):
    """Write the bundle. The last stage also reads `t1`, and `t1` is a second output."""
    groups = [stage.split("+") for stage in split.split(":")]
    specs = [TensorSpec(f"t{index}", "float32", shape) for index in range(len(groups) + 1)]
    with Draft(path) as draft:
        stages = []
        for index, devices in enumerate(groups):
            skipping = [specs[1]] if index == len(groups) - 1 > 1 else []
            stage = Stage(
                devices=devices,
                precision="fp32",
                streams=streams,
                layers=(index, index),
                macs=0,
                inputs=[specs[index], *skipping],
                outputs=[specs[index + 1]],
                onnx=f"stages/{index}.onnx",
                loadables=loadables,
            )
            onnx.save(_model(stage), draft.file(stage.onnx))
            layouts = {
                t.name: Layout(t.dtype, "LINEAR", t.nbytes) for t in specs[index : index + 2]
            }
            layouts.update({t.name: layouts[specs[index].name] for t in skipping})
            for kind in plan_kinds(stage):
                stage.plans[kind] = plan = Plan(
                    file=f"plans/{index}.{kind}.plan",
                    backend="arithmetic",
                    built_from="",
                    identity={},
                    layouts=layouts,
                    loadables=loadables,
                )
                draft.file(plan.file).write_bytes(b"plan")
            stages.append(stage)
        outputs = list(dict.fromkeys([specs[-1], specs[1]]))
        fields = {"target": "orin", "batch": shape[0], **fields}
        manifest = Manifest(
            model="chain", inputs=specs[:1], outputs=outputs, stages=stages, **fields
        )
        return draft.commit(manifest)


def frame(number, shape=(1, 4)):
    return np.full(shape, number, np.float32)


def answer(x, stages):
    first = value = 2 * x + 1
    for index in range(1, stages):
        value = 2 * (value + (first if index == stages - 1 > 1 else 0)) + 1
    return value


def last(outputs):
    return next(iter(outputs.values()))


def name_of(backend):
    return f"{backend.__module__}:{backend.__name__}"


def _model(stage):
    (y,) = stage.outputs
    nodes = [
        helper.make_node("Sum", [tensor.name for tensor in stage.inputs], ["sum"]),
        helper.make_node("Sum", ["sum", "sum", "one"], [y.name]),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(t.name, onnx.TensorProto.FLOAT, t.shape) for t in tensors]
        for tensors in (stage.inputs, stage.outputs)
    )
    one = onnx.numpy_helper.from_array(np.float32(1), "one")
    graph = helper.make_graph(nodes, "stage", inputs, outputs, [one])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class Arithmetic(Backend):
    program = None

    def check(self, manifest):
        pass

    def identity(self):
        return {}

    def build(self, job):
        return Built(b"plan")

    def load(self, plan, stage, device, plugins):
        return self.program(stage, device)


class _HostSum(HostProgram):
    def __init__(self, stage, device):
        self.stage, self.chance = stage, random.Random(stage.layers[0])

    def run(self, arrays):
        total = sum(arrays[tensor.name] for tensor in self.stage.inputs)
        OnHost.during(self.stage.layers[0], total)
        if self.chance.random() < 0.05:
            time.sleep(self.chance.random() * 1e-3)
        arrays[self.stage.outputs[0].name][...] = 2 * total + 1


class OnHost(Arithmetic):
    """Stages take a random time. A test may replace `during` to act inside one."""

    on_host, program = True, _HostSum

    @staticmethod
    def during(stage, total):
        pass


class DeviceSum(CudaProgram):
    """Like a TensorRT engine, it is captured on the GPU and keeps its addresses on the DLA."""

    def __init__(self, stage, device):
        self.inputs = [tensor.name for tensor in stage.inputs]
        self.output, self.index = stage.outputs[0].name, stage.layers[0]
        self.capturable, self.fixed_addresses = device == "gpu", device != "gpu"
