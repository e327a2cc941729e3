"""Sizes beyond which input is refused before anything is allocated. All are far above real use."""

LAYERS = 1_000_000
TENSOR_ELEMENTS = 2**31 - 1  # TensorRT's own limit
SUBGRAPH_DEPTH = 16
TEXT_BYTES = 2**30
IMAGE_PIXELS = 2**28
STAGES = 256
STREAMS = 64
BUFFERS = 256
WORKERS = 256
BATCH = 4096
WORKSPACE_MIB = 2**24
