"""Open bundles and run them. Nothing here needs onnx or GraphSurgeon."""
