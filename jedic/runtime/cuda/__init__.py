"""The CUDA driver: stages on a GPU or DLA, chained by events, with host stages among them."""
