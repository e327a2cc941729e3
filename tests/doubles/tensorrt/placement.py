"""A plan's kernels and loadables, as the inspector, the log and the profiler tell them."""

from itertools import groupby

_NOT_ON_THE_DLA = {"Softplus", "Div", "Exp", "Erf", "NonZero", "Gather", "GlobalAveragePool"}
_NOT_ON_THE_DLA |= {"ArgMax", "GatherElements", "Pad", "TopK", "SHAPE"}
KERNEL_MS, REFORMAT_MS, LOADABLE_MS, LAUNCH_MS = 0.25, 0.0625, 4.0, 0.0078125

_OPENS_A_KERNEL = {"Conv", "Gemm", "MatMul", "MaxPool", "Resize", "Concat"}
_NO_LAYER = {"Cast", "QuantizeLinear", "DequantizeLinear", "CONSTANT", "SHUFFLE"}  # once folded


def runs(controls, network, config):
    """Return each run of layers on one device, and whether that is the GPU."""
    refused = controls.off_the_dla | config._on_gpu

    def moves(layer):
        excludes_padding = not layer._attributes.get("count_include_pad")
        if layer._op == "AveragePool" and controls.xavier and excludes_padding:
            return True
        return layer._op in _NOT_ON_THE_DLA or layer.name in refused

    layers = [layer for layer in network._layers if layer._op not in _NO_LAYER]
    return [(moved, list(run)) for moved, run in groupby(layers, moves)]


def loadable_name(layers):
    return f"{{ForeignNode[{'...'.join(dict.fromkeys([layers[0].name, layers[-1].name]))}]}}"


def place(trt, network, config, edges):
    """Return the inspector's description of each layer of the engine."""
    version, placed = trt._controls.version, []
    inputs = [tensor.name for tensor in network._inputs]

    def add(name, kind, nodes=(), reads=(), writes=()):
        layer = {"Name": name, "LayerType": kind}
        layer.update(Inputs=[{"Name": x} for x in reads], Outputs=[{"Name": x} for x in writes])
        if version >= (8, 6):
            layer["Metadata"] = "\x1e".join(f"[ONNX Layer: {node}]" for node in nodes)
        placed.append(layer)

    def on_gpu(name, kind, nodes):
        # From version 11 the graph compiler makes the kernels, and names them after no node.
        compiled = f"__myl_Move_myl0_{len(placed)}", "kgen"
        add(*(compiled if version >= (11,) else (name, kind)), nodes)

    inner = {name: f"{name} copy" if x["format"] == "LINEAR" else name for name, x in edges.items()}
    for name in (name for name in inputs if inner[name] != name):
        add(f"{name} to nvm", "Reformat", (), [name], [inner[name]])
    for layer in (layer for layer in network._layers if layer._op == "Cast"):
        on_gpu(layer.name, "Cast", [layer.name])
    for moved, layers in runs(trt._controls, network, config):
        names = [layer.name for layer in layers]
        if moved:
            for name in set(names) - config._on_gpu:
                trt._log("WARNING", f"Layer '{name}' (ACTIVATION): Unsupported on DLA.")
            on_gpu(f"PWN({', '.join(names)})", "PointWiseV2", names)
        else:
            reads = [inner[x.name] for each in layers for x in each._inputs if x.name in edges]
            writes = [inner[x.name] for each in layers for x in each._outputs if x.name in edges]
            add(loadable_name(layers), "DLA", names, reads, writes)
            for name in names if version >= (10,) else ():
                trt._log("INFO", f"[DlaLayer] CONVOLUTION: {name}")
        trt._log("INFO", f"[{'Gpu' if moved else 'Dla'}Layer] {placed[-1]['Name']}")
    for name in edges:
        if inner[name] != name and name not in inputs:
            add(f"{name} from nvm", "Reformat", (), [inner[name]], [name])
    for name in edges:
        add(f"{name} copy finish", "FinishNvmRegion", reads=[inner[name]])
    return placed


def fuse(trt, network, config, edges):
    """Describe a GPU plan, whose kernels each take in what follows them, even of another layer."""
    version, kernels = trt._controls.version, []
    for layer in (layer for layer in network._layers if layer._op not in _NO_LAYER):
        kernels += [[]] if layer._op in _OPENS_A_KERNEL or not kernels else []
        kernels[-1].append(layer.name)
    described = []
    for number, (first, *rest) in enumerate(kernels):
        name, kind = first + f" + PWN({', '.join(rest)})" * bool(rest), "CaskConvolution"
        if version >= (11,):
            name, kind = f"__myl_Conv_myl0_{number}", "kgen"
        described.append({"Name": name, "LayerType": kind})
        if version >= (8, 6):
            described[-1]["Metadata"] = "\x1e".join(f"[ONNX Layer: {x}]" for x in (first, *rest))
    name = f"Reformatting CopyNode for Input Tensor 0 to {described[0]['Name'] if kernels else ''}"
    return [{"Name": name, "LayerType": "Reformat"}, *described]


def profile(layers):
    """As in NVIDIA/TensorRT issue 3143, a loadable's time goes to the kernel that waits for it."""
    waiting = 0
    for layer in layers:
        own = {"DLA": LAUNCH_MS, "FinishNvmRegion": 0, "Reformat": REFORMAT_MS}
        is_kernel = layer["LayerType"] not in ("DLA", "FinishNvmRegion")
        yield layer["Name"], own.get(layer["LayerType"], KERNEL_MS) + waiting * is_kernel
        waiting = LOADABLE_MS * (layer["LayerType"] == "DLA")
