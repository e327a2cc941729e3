"""Damage text in the ways that editing does, for seeded tests of parsers."""

import re

_VALUES = ["", "0", "-1", "1", "2", "3", "7", "-3", "0.5", "1e999", "nan", "2000000000", "9" * 5000]
_VALUES += ["1,2", ",", "x", "007", "²", "٣", "."]
_MARKS = [*'[](){}=,;:#"\\/@% \n', "\\xZZ", "/*", "é"]


def mutate(text, rng):
    for _ in range(rng.randint(1, 2)):
        lines, place = text.split("\n"), rng.randrange(len(text) + 1)
        a, b = rng.randrange(len(lines)), rng.randrange(len(lines))
        numbers = list(re.finditer(r"-?[0-9]+", text))
        kind = rng.randrange(10)
        if kind == 0:
            text = text[:place]
        elif kind == 1:
            text = text[:place] + rng.choice(_MARKS) + text[place + rng.randrange(2) :]
        elif kind == 2:
            text = "\n".join(lines[:a] + lines[a + 1 :])
        elif kind == 3:
            text = "\n".join([*lines[:a], lines[b], *lines[a:]])
        elif numbers:
            number = rng.choice(numbers)
            text = text[: number.start()] + rng.choice(_VALUES) + text[number.end() :]
    return text
