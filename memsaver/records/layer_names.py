"""Builds one name for layers that a model repeats, such as the same layer in each block."""

import re
from collections.abc import Sequence

_NUMBERS = re.compile(r"_?\d+")


def unnumbered(path: str) -> str:
    return _NUMBERS.sub("", path)


def name_for_all(paths: Sequence[str]) -> str:
    """Return one name, such as "block_*/dense", for paths that differ only in their numbers."""
    parts = zip(*(path.split("/") for path in paths), strict=True)
    return "/".join(names[0] if len(set(names)) == 1 else _with_star(names) for names in parts)


def _with_star(names: Sequence[str]) -> str:
    # Split each name into alternating text and numbers. The pieces line up, unless only some of the
    # names have a number.
    pieces = [re.split(r"(\d+)", name) for name in names]
    if len(set(map(len, pieces))) > 1:
        shortest = min(names, key=len)
        return (shortest if all(n.startswith(shortest) for n in names) else "") + "*"
    return "".join(own[0] if len(set(own)) == 1 else "*" for own in zip(*pieces, strict=True))
