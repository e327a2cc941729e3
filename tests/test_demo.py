import re
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_plans_compiles_scores_and_draws(cli):
    out = cli("demo").out

    in_float, in_int8 = map(
        float, re.findall(r"([0-9.]+) (?:in float|as compiled)\b", out.splitlines()[-2])
    )
    assert in_float > 0.9
    assert in_int8 > in_float - 0.03
    assert re.search("dla0.*On the GPU alone.*INT8 accuracy", out, re.DOTALL)
    assert "self-test passed" in out
    assert len(list(Path("out/drawn").iterdir())) == 100
