"""Small networks for the search's tests. Their weights are zero."""

import random
from dataclasses import replace

from jedic.compiler.compilation import Extent
from jedic.compiler.decisions import planner_for
from jedic.compiler.opening import open_compilation
from tools.networks import Net


def random_network(seed, layers=7):
    """Convolutions with skips, side outputs and now and then a layer that the DLA refuses."""
    chance = random.Random(seed)
    net = Net(f"random{seed}", (1, 3, *[chance.choice([32, 64, 96])] * 2))
    made, outputs = [net.conv(net.input, chance.choice([32, 64]), 3)], []
    for _ in range(layers - 1):
        x, roll = made[-1], chance.random()
        alike = [other for other in made[:-1] if other.shape == x.shape]
        if roll < 0.15 and alike:
            made.append(net.op("Add", x, chance.choice(alike)))
        elif roll < 0.25:
            made.append(net.op("Exp", x))
        elif roll < 0.35 and len(made) > 1:
            made.append(net.join(x, chance.choice(made[:-1])))
        else:
            if roll < 0.55 and len(made) > 1:
                outputs.append(x)
                x = chance.choice(made[:-1])
            made.append(net.conv(x, chance.choice([32, 64, 128, 192]), chance.choice([1, 3, 3])))
    return net.finish(*outputs, made[-1])


def convolutions(count=8, channels=128, size=52, batch=1):
    net = Net("convolutions", (batch, 3, size, size))
    x = net.input
    for _ in range(count - 1):
        x = net.conv(x, channels, 3)
    return net.finish(net.conv(x, 8, 3, 4))


def space_of(graph, target, options):
    with open_compilation(graph, target, replace(options, verify=False)) as c:
        return planner_for(c.run(Extent.SOURCE)).space
