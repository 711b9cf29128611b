"""Which values XLA stores, because one loop would compute them again for each of many shifted copies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

# XLA stores a value rather than compute each of its elements more often than this.
_MOST = 3.5


class Repeats:
    """Is told of ops from the last to the first. `stored` has the values that it has found."""

    def __init__(self) -> None:
        self.stored: set[Any] = set()
        self._shifted: dict[Any, float] = defaultdict(float)
        self._unshifted: dict[Any, float] = defaultdict(float)

    def reads(self, value: Any) -> float:
        """How often a loop reads each of its elements."""
        return self._shifted[value] + self._unshifted[value]

    def shift(self, ins: Sequence[Any], outs: Sequence[Any], times: Sequence[float] = ()) -> None:
        """An op that moves elements, and reads each operand so many `times`. A slice reads only its share."""
        for i, value in enumerate(ins):
            each = times[i] if times else min(_size(outs[0]) / _size(value), 1)
            self._shifted[value] += each * self._computations(outs)

    def compute(self, ins: Sequence[Any], outs: Sequence[Any], is_cheap: bool = True) -> None:
        """An elementwise op. Of a cheap function of one array, it is the array that is stored."""
        if self._computations(outs) > _MOST and (not is_cheap or sum(bool(v.ndim) for v in ins) > 1):
            self.stored.update(outs)
        self.read(ins, self._computations(outs))

    def read(self, ins: Sequence[Any], times: float = 1) -> None:
        for value in ins:
            self._unshifted[value] = max(self._unshifted[value], times)

    def _computations(self, outs: Sequence[Any]) -> float:
        return max([1, *(self.reads(value) for value in outs if value not in self.stored)])


def _size(value: Any) -> int:
    return max(math.prod(value.shape), 1)
