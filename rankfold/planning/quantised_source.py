"""A quantised source is already smaller than the floats that `keep` and `size` are spent on."""

import math

from rankfold.config.units import show_bytes
from rankfold.errors import InputError


def check_smaller(
    stored: int, tensors: int, untouched: int, targets: int, smallest: int, sized: bool
) -> None:
    """Bytes: of the source's files, of the output, of what is no target and of the targets as floats, and the
    least that the targets can take."""
    if tensors < stored:
        return
    if untouched + smallest >= stored:
        remedy = f"no budget helps, as {show_bytes(untouched)} are no target and would be written as floats"
    elif sized:
        remedy = "ask for less than that"
    else:
        most = math.floor(1e3 * (stored - untouched - 1) / targets) / 1e3
        remedy = f"`keep` counts against the weights as floats, so ask for {most:g} or less, or give a `size`"
    raise InputError(
        f"{'size' if sized else 'keep'}: the output would take {show_bytes(tensors)}, and its quantised "
        f"source takes {show_bytes(stored)}; {remedy}"
    )
