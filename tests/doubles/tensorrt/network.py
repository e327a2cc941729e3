"""The parser, and the network that it fills."""

import weakref

from tests.doubles.tensorrt.binding import Field, only

_TYPES = {1: "FLOAT", 10: "HALF", 3: "INT8", 2: "UINT8", 6: "INT32", 7: "INT64", 9: "BOOL"}
_ARRIVALS = {"Mish": (10,), "LayerNormalization": (8, 6), "DeformConv": (10, 1)}


class ITensor:
    name = Field()
    dtype = Field(writable_until=(11,))
    allowed_formats = Field(1)

    def __init__(self, name, element=1):
        types = self._trt.DataType
        self._name, self._range = name, None
        self._dtype = getattr(types, _TYPES[element], types.INT32)  # version 8 narrows INT64

    @only(until=(11,))
    def set_dynamic_range(self, min, max):
        self._range = max
        return True


class ILayer:
    name = Field()
    type = Field(writable=False)
    num_outputs = Field(writable=False)
    precision = Field(until=(11,))

    def __init__(self, node, outputs):
        self._name, self._op = node.name, node.op_type
        self._outputs, self._num_outputs = outputs, len(outputs)
        self._stored_as = None
        types = self._trt.LayerType  # it has only the two that need telling apart
        self._type = types.DEQUANTIZE if self._op == "DequantizeLinear" else types.CONVOLUTION

    @only(until=(11,))
    def set_output_type(self, index, dtype):
        self._stored_as = dtype.name

    def get_output(self, index):
        return self._outputs[index]


class INetworkDefinition:
    num_inputs = Field(writable=False)
    num_outputs = Field(writable=False)
    num_layers = Field(writable=False)

    def __init__(self, flags):
        self._flags = flags

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def get_layer(self, index):
        return self._layers[index]

    def _fill(self, model):
        trt, graph = self._trt, model.graph
        self._inputs, self._outputs = (
            [trt.ITensor(value.name, value.type.tensor_type.elem_type) for value in values]
            for values in (graph.input, graph.output)
        )
        edges = {tensor.name: tensor for tensor in self._outputs}
        self._layers = [
            trt.ILayer(node, [edges.get(name) or trt.ITensor(name) for name in node.output])
            for node in graph.node
        ]
        self._num_inputs, self._num_outputs = len(self._inputs), len(self._outputs)
        self._num_layers = len(self._layers)


class ParserError:
    def __init__(self, index, name, text):
        self._index, self._name, self._text = index, name, text

    def node(self):
        return self._index

    @only(since=(10,))
    def node_name(self):
        return self._name

    def desc(self):
        return self._text


class OnnxParser:
    num_errors = Field(0, writable=False)

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        import onnx  # running plans must not need it

        assert isinstance(model, str)
        version = self._trt._controls.version
        self._model = onnx.load(model)
        errors = [
            (index, node.name, reason)
            for index, node in enumerate(self._model.graph.node)
            if (reason := self._refusal(node))
        ]
        if version < (10,):
            implicit = [(-1, "", "This parser needs a network with an explicit batch dimension.")]
            errors = errors[:1] if self._network._flags & 1 else implicit
        self._errors = [self._trt.ParserError(*error) for error in errors]
        self._num_errors = len(errors)
        for _, _, reason in errors:
            self._trt._log("ERROR", reason)
        if not errors:
            self._network._fill(self._model)
            self._network._parser = weakref.ref(self)
        return not errors

    def get_error(self, index):
        return self._errors[index]

    def _refusal(self, node):
        controls = self._trt._controls
        if any(attribute.name.startswith("__") for attribute in node.attribute):
            return "Unknown attribute."
        if node.domain or controls.version < _ARRIVALS.get(node.op_type, (0,)):
            return 'creator && "Plugin not found, are its name, version and namespace correct?"'
        return "false" if node.op_type in controls.unparsed else None
