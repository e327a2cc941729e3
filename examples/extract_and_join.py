"""Take a backbone out of one model, and join it to a head of your own."""

import numpy as np

import jedic

detector = jedic.load("zoo:shapes")
features = detector.layer(2).output
backbone = detector.extract(outputs=[features])

head = jedic.Graph(name="classifier")
x = head.add_input("features", features.shape)
weights = np.random.default_rng(0).normal(size=(features.shape[1], 10)).astype(np.float32)
with head.append(layer="pool") as new:
    x = new.op("Flatten", new.op("GlobalAveragePool", x))
with head.append(layer="dense") as new:
    head.add_output(new.op("Softmax", new.op("Gemm", x, weights), name="scores"))

classifier = backbone.join(head)
scores = classifier.run({"input": np.zeros(classifier.inputs[0].shape, np.float32)})["scores"]
print(scores.shape, round(float(scores.sum()), 3))
classifier.save("classifier.onnx")
