"""Which values XLA stores, because one loop would compute them again for each of many shifted copies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

# XLA stores a value rather than compute each of its elements more often than this.
_MOST = 2.5


class Repeats:
    """Is told of ops from the last to the first. `stored` has the values that it has found."""

    def __init__(self) -> None:
        self.stored: set[Any] = set()
        self._shifted: dict[Any, float] = defaultdict(float)
        self._unshifted: dict[Any, float] = defaultdict(float)
        self._users: dict[Any, list[Any]] = defaultdict(list)
        self._cheap: set[Any] = set()  # The cheap functions of one array of their size.

    def reads(self, value: Any) -> float:
        """How often a loop reads each of its elements."""
        return self._shifted[value] + self._unshifted[value]

    def shift(self, ins: Sequence[Any], outs: Sequence[Any], times: Sequence[float] = ()) -> None:
        """An op that moves elements, and reads each operand so many `times`. A slice reads only its share."""
        for i, value in enumerate(ins):
            each = times[i] if times else min(_size(outs[0]) / _size(value), 1)
            self._shifted[value] += each * self._computations(outs)
            self._users[value].append(None)

    def compute(self, ins: Sequence[Any], outs: Sequence[Any], is_cheap: bool = True) -> None:
        """An elementwise op. Of a cheap function of one array, it is the array that is stored."""
        arrays, times = [value for value in ins if value.ndim], self._computations(outs)
        if is_cheap and len(arrays) <= 1:
            self._cheap.update(out for out in outs if arrays and _size(out) == _size(arrays[0]))
        elif times > _MOST:
            self.stored.update(map(self._last, outs))
            times = 1
        self.read(ins, times, outs[0])

    def read(self, ins: Sequence[Any], times: float = 1, user: Any = None) -> None:
        for value in ins:
            self._unshifted[value] = max(self._unshifted[value], times)
            self._users[value].append(user)

    def _last(self, value: Any) -> Any:
        """The end of the chain of cheap functions that alone read it."""
        while len(users := self._users[value]) == 1 and users[0] in self._cheap:
            value = users[0]
        return value

    def _computations(self, outs: Sequence[Any]) -> float:
        return max([1, *(self.reads(value) for value in outs if value not in self.stored)])


def _size(value: Any) -> int:
    return max(math.prod(value.shape), 1)
