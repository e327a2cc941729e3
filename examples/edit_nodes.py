"""Look up, replace, insert and remove nodes, add an output, and save the result."""

import jedic

graph = jedic.load("zoo:shapes")
print(graph.layer(0).type, graph.layer(0).output_shape)

# Replace: the new nodes take over the old one's output, name and layer number.
pool = graph.find("MaxPool")[0]
with graph.replace(pool) as new:
    window = {key: pool.attrs[key] for key in ("kernel_shape", "pads", "strides")}
    new.op("AveragePool", pool.inputs[0], count_include_pad=1, **window)

# Insert: from now on the model takes pixels from 0 to 255.
pixels = graph.tensor("input")
with graph.insert_after(pixels) as new:
    new.op("Mul", pixels, 1 / 255)

# Remove: whatever read the node's output reads its input.
graph.remove(graph.find("Tanh")[-1])

graph.add_output(graph.layer(2).output)
graph.save("edited.onnx")
print([tensor.name for tensor in jedic.load("edited.onnx").outputs])
