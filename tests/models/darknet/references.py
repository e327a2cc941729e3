"""The seeded weights and inputs for which ../shared holds the real darknet's outputs."""

import runpy

import numpy as np

TOLERANCE = 5e-4


class Reference:
    def __init__(self, data, name, folder):
        maker = runpy.run_path(str(data / "darknet/make_weights.py"))
        self.cfg, self.weights = data / f"darknet/cfg/{name}.cfg", folder / f"{name}.weights"
        self.stored = dict(np.load(data / f"darknet/reference/{name}.npz"))
        height, width = (int(n) for n in self.stored["input_shape"][-2:])
        self.input = maker["make_input"](height, width)
        maker["write_weights"](
            maker["resize_cfg"](self.cfg.read_text(), height, width), self.weights
        )

    def check(self, outputs):
        """Hold a model's outputs to darknet's, and return the largest difference."""
        layers, errors = self.stored["output_layers"], []
        assert len(outputs) == len(layers)
        for found, layer in zip(outputs.values(), layers):
            classifier = self.stored["layer_types"][layer] == "softmax"
            expected = self.stored[f"{'out' if classifier else 'raw'}_{layer}"]
            assert found[0].shape == ((expected.size,) if classifier else expected.shape)
            errors.append(np.abs(found.ravel() - expected.ravel()).max())
        assert max(errors) < TOLERANCE
        return max(errors)
