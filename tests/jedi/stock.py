"""JEDI's twelve files for tkDNN: darknet's cfg, JEDI's last layer and heads, and our split."""

STOCK = {
    "sample": ("yolov2", 53, [53], "dla0:gpu@tensor:layer12/linear"),
    "yolov2": ("yolov2", 53, [53], "gpu"),
    "yolov2tiny": ("yolov2-tiny", 23, [23], "gpu"),
    "yolov3": ("yolov3", 178, [140, 159, 178], "dla0:dla1:gpu@layer20,layer45"),
    "yolov3tiny": ("yolov3-tiny", 34, [25, 34], "gpu"),
    "yolov4": ("yolov4", 268, [232, 250, 268], "gpu:dla0+dla1:gpu@layer30,layer79"),
    "yolov4tiny": ("yolov4-tiny", 56, [47, 56], "gpu"),
    "yolov4csp": ("yolov4-csp", 289, [239, 264, 289], "gpu"),
    "yolov4x": ("yolov4x-mish", 339, [281, 310, 339], "gpu"),
    "cspresnext": ("csresnext50-panet-spp", 227, [191, 209, 227], "dla0:dla1@layer77"),
    "densenet": ("densenet201_yolo", 507, [507], "dla0"),
    "centernet_dla34": (None, 163, [154, 155, 159, 163], "dla0+dla1:gpu@layer54"),
}
