import numpy as np
import pytest

from jedic import InputError
from jedic.bundle.manifest import Manifest, Stage, TensorSpec
from jedic.runtime.batches import rows, write_frame
from jedic.runtime.host.driver import HostSlot

INPUTS = [
    TensorSpec("image", "float32", (4, 2)),
    TensorSpec("depth", "float32", (4,)),
    TensorSpec("size", "int64", (2,)),
]
OUTPUTS = [
    TensorSpec("scores", "float32", (4, 3)),
    TensorSpec("anchors", "float32", (10, 2)),
    TensorSpec("steps", "float32", (8, 4)),
    TensorSpec("total", "float32", ()),
]
STAGE = Stage(
    devices=["cpu"], precision="fp32", streams=1, layers=(0, 0), macs=0,
    inputs=INPUTS, outputs=OUTPUTS, onnx="",
)  # fmt: skip
MANIFEST = Manifest(model="", target="cpu", batch=4, inputs=INPUTS, outputs=OUTPUTS, stages=[STAGE])


@pytest.mark.parametrize("count", [1, 3, 4])
def test_only_tensors_with_a_row_for_each_frame_are_sliced(count):
    row = rows(MANIFEST, HostSlot(MANIFEST).outputs(), 0, count)
    assert [array.shape for array in row.values()] == [(count, 3), (10, 2), (8, 4), ()]


def test_a_partial_batch_repeats_its_first_frame_and_takes_other_inputs_whole():
    slot = HostSlot(MANIFEST)
    image = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]

    count = write_frame({"image": image, "depth": [7.0, 8.0, 9.0], "size": [5, 6]}, slot, MANIFEST)

    assert count == 3
    assert [a.tolist() for a in slot.inputs().values()] == [
        [*image, image[0]],
        [7, 8, 9, 7],
        [5, 6],
    ]


@pytest.mark.parametrize(("depths", "sizes", "message"), [(3, 2, "numbers of"), (2, 1, "shape")])
def test_inputs_that_disagree_are_refused(depths, sizes, message):
    frame = {"image": np.ones((2, 2)), "depth": np.ones(depths), "size": np.ones(sizes, int)}
    with pytest.raises(InputError, match=message):
        write_frame(frame, HostSlot(MANIFEST), MANIFEST)
