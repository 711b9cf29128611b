"""When the terms of a sum may be multiplied in its place.

Terms of 2 and -1 times infinity add up to NaN, and their sum times infinity does not. No device can mend that without
the other terms, so a sum that jdist itself left Partial passes only a factor that is known to be finite.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jax import Array

from jdist._layout.grid import Axes
from jdist._reshard import blocks
from jdist._rules.known import bounds
from jdist._rules.rule import Op, Rule, Site


def scaling(rule: Rule, op: Op, linear: Sequence[int], divides: bool = False) -> Rule:
    """`rule`, for the product of its first two operands, which is linear in those of `linear` but for infinities."""
    ranges = {i: bounds(op.ins[1 - i]) for i in linear}
    safe = [i for i in linear if (not ranges[i].has_zero if divides else ranges[i].is_finite)]
    # A factor that is known to be infinite is no risk, but a fault.
    linear = [i for i in linear if i in safe or op.ins[1 - i].literal is None]
    if safe or not linear:
        return dataclasses.replace(rule, linear=tuple((i,) for i in safe))

    def lower(site: Site) -> Sequence[Array]:
        site = dataclasses.replace(site, correct=functools.partial(_keeping_zeros, site.terms, rule.pointwise))
        return rule.lower(site) if rule.lower else site.bind()

    return dataclasses.replace(rule, linear=tuple((i,) for i in linear), needs_finite=True, lower=lower)


def _keeping_zeros(terms: Mapping[int, Axes], pointwise: bool, operands: Sequence[Array], out: Array) -> Array:
    """A term of zero stays so, which makes a Partial with one term, as `distribute` gives, exact.

    `operands` are what the op read. With a halo, that is more than the device's own block.
    """
    for i, axes in terms.items():
        present = operands[i] != 0
        out = blocks.select((present if pointwise else present.any()) | (blocks.position(axes) == 0), out, 0)
    return out
