"""Rewords the keywords of Python in a message as the flags of the command."""

import re

_KEYWORD = re.compile(
    r"(?<![(\w])(budget|input_shape|max_overhead|checkpoints|device|batch|precision|lora)"
    r"""=(?:["']([^"']*)["']|(\d+)|True)|(?<=without )(max_overhead)"""
)


def as_flags(text: str) -> str:
    return _KEYWORD.sub(
        lambda m: f"--{(m[1] or m[4]).replace('_', '-')} {m[2] or m[3] or ''}".rstrip(), text
    )
