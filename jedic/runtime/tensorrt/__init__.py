"""TensorRT and TensorRT-RTX, as far as running a plan needs them."""
