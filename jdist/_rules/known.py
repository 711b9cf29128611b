"""What can be proved about a value before the program runs, from the ops that make it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# How many ops upstream a proof may look, and the most elements that it computes.
_DEPTH, _ELEMENTS = 12, 64

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": lambda op, x, y: x + y,
    "sub": lambda op, x, y: x - y,
    "mul": lambda op, x, y: x * y,
    "neg": lambda op, x: -x,
    "lt": lambda op, x, y: x < y,
    "max": lambda op, x, y: np.maximum(x, y),
    "min": lambda op, x, y: np.minimum(x, y),
    "select_n": lambda op, which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda op, x: x,
    "squeeze": lambda op, x: x.reshape(op.outs[0].shape),
    "concatenate": lambda op, *xs: np.concatenate(xs, op.params["dimension"]),
    "broadcast_in_dim": lambda op, x: np.broadcast_to(x.reshape(_spread(op)), op.outs[0].shape),
}


def _spread(broadcast: Any) -> list[int]:
    """The shape of a broadcast's operand, with the result's rank."""
    sizes = dict(zip(broadcast.params["broadcast_dimensions"], broadcast.ins[0].shape, strict=True))
    return [sizes.get(d, 1) for d in range(broadcast.outs[0].ndim)]


def made_by(value: Any, *names: str) -> Any:
    """The op that makes `value`, if it is one of `names`."""
    return value.producer if value.producer is not None and value.producer.name in names else None


def box_of(value: Any) -> tuple[Any, list[int]] | None:
    """The array of which `value` is a contiguous part, and where that starts."""
    if (op := made_by(value, "slice")) and set(op.params["strides"] or (1,)) == {1}:
        return op.ins[0], [int(start) for start in op.params["start_indices"]]
    if op := made_by(value, "split"):
        before = sum(op.params["sizes"][: next(i for i, out in enumerate(op.outs) if out is value)])
        return op.ins[0], [int(before) * (d == op.params["axis"]) for d in range(value.ndim)]
    return None


@dataclass(frozen=True)
class Filled:
    """A note on the sizes of some groups: the share of the rows that they are expected to hold."""

    share: float


def filled_share(sizes: Any) -> float:
    """What a note says of these sizes, which may have been saved for a backward pass since. Only costs rest on it."""
    while (op := getattr(sizes, "producer", None)) is not None and op.ins:
        if isinstance(note := op.params.get("note"), Filled):
            return note.share
        if not (op.is_link or op.traits.view or op.traits.selects):
            break
        sizes = op.ins[0]
    return 1


def _given(value: Any) -> np.ndarray | None:
    return getattr(value, "constant", None) if value.literal is None else value.literal


def integers(value: Any, depth: int = _DEPTH) -> np.ndarray | None:
    """The elements of a small array of integers or bools, if they are fixed."""
    if value.dtype.kind not in "iub" if isinstance(value.dtype, np.dtype) else True:
        return None
    if (given := _given(value)) is not None:
        return given
    op = made_by(value, *_FOLDS)
    if not op or not depth or math.prod(value.shape) > _ELEMENTS:
        return None
    operands = []
    for operand in op.ins:
        operands.append(integers(operand, depth - 1))
        if operands[-1] is None:
            return None
    with np.errstate(over="ignore"):
        return np.asarray(_FOLDS[op.name](op, *operands)).astype(value.dtype)


class Progression(NamedTuple):
    """An array of integers that is `start + step * i` at index i of `dim`. With no dim, it is `start` throughout."""

    start: int
    step: int = 0
    dim: int | None = None

    def ends(self, shape: Sequence[int]) -> tuple[int, int]:
        return self.start, self.start + (0 if self.dim is None else self.step * (shape[self.dim] - 1))


def progression(value: Any, depth: int = _DEPTH) -> Progression | None:
    """What `value` is, if it is an `arange` along one dim, or the same throughout."""
    if not jnp.issubdtype(value.dtype, jnp.integer) or not math.prod(value.shape) or not depth:
        return None
    given = integers(value)
    found = _traced_progression(value, depth - 1) if given is None else _given_progression(given.astype(np.int64))
    limits = jnp.iinfo(value.dtype)
    return found if found and all(limits.min <= end <= limits.max for end in found.ends(value.shape)) else None


def _given_progression(given: np.ndarray) -> Progression | None:
    start = int(given.flat[0])
    if (given == start).all():
        return Progression(start)
    for d, n in enumerate(given.shape):
        rows = np.moveaxis(given, d, -1)
        if n > 1 and (rows == start + (step := int(rows.flat[1]) - start) * np.arange(n)).all():
            return Progression(start, step, d)
    return None


def _traced_progression(value: Any, depth: int) -> Progression | None:
    op = made_by(value, "iota", "broadcast_in_dim", "convert_element_type", "select_n", "add", "mul")
    if not op:
        return None
    if op.name == "iota":
        dim = op.params["dimension"]
        return Progression(0, 1, dim) if value.shape[dim] > 1 else Progression(0)
    if op.name == "select_n":
        # This is how `jnp` counts negative indices from the end.
        test, found = made_by(op.ins[0], "lt"), progression(op.ins[1], depth)
        plain = test and test.ins[0] is op.ins[1] and progression(test.ins[1], depth) == Progression(0)
        return found if plain and found and min(found.ends(value.shape)) >= 0 else None
    operands = [found for operand in op.ins if (found := progression(operand, depth))]
    if len(operands) < len(op.ins):
        return None
    x, *others = sorted(operands, key=lambda found: found.dim is None)
    if op.name == "broadcast_in_dim" and x.dim is not None:
        return x._replace(dim=int(op.params["broadcast_dimensions"][x.dim]))
    if not others or others[0].dim is not None:
        return None if others else x
    c = others[0].start
    return x._replace(start=x.start + c) if op.name == "add" else Progression(x.start * c, x.step * c, x.dim)


class Range(NamedTuple):
    """Bounds on the elements that are not NaN."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high


_FIXED = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "sign"), Range(-1, 1)),
    **dict.fromkeys(("exp", "exp2", "abs", "square"), Range(0)),
    "logistic": Range(0, 1),
}
# Ops whose elements are among those of some of their operands.
_PICKS = {
    **dict.fromkeys(
        ("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice", "split", "unstack"),
        slice(1),
    ),
    **dict.fromkeys(("tile", "top_k", "stop_gradient", "copy", "name", "pvary", "convert_element_type"), slice(1)),
    **dict.fromkeys(("concatenate", "stack", "pad", "max", "min"), slice(None)),
    "select_n": slice(1, None),
}
_CORNERS: dict[str, Callable[[float, float], float]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
}


def bounds(value: Any) -> Range:
    """Where the elements of `value` lie. Masks, activations and the weights of a softmax are seen to be finite."""

    @functools.cache
    def of(value: Any, depth: int) -> Range:
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return _of_exact(value)
        if (given := _given(value)) is not None:
            numbers = given.astype(np.float64)
            numbers = numbers[~np.isnan(numbers)]
            return Range(numbers.min(), numbers.max()) if numbers.size else Range(1, 1)
        if value.producer is None or not depth:
            return Range()
        found, limits = _through(value.producer, lambda v: of(v, depth - 1)), jnp.finfo(value.dtype)
        if not (-float(limits.max) / 2 < found.low and found.high < float(limits.max) / 2):
            return Range(0 if found.low >= 0 else -math.inf)
        tiny = float(limits.tiny)
        return Range(0 if 0 < found.low < tiny else found.low, 0 if -tiny < found.high < 0 else found.high)

    return of(value, _DEPTH)


def _of_exact(value: Any) -> Range:
    if (given := integers(value)) is not None and given.size:
        return Range(float(given.min()), float(given.max()))
    if value.dtype == jnp.bool_:
        return Range(0, 1)
    if jnp.issubdtype(value.dtype, jnp.integer):
        return Range(float(jnp.iinfo(value.dtype).min), float(jnp.iinfo(value.dtype).max))
    if (given := _given(value)) is not None and given.size and np.isfinite(given).all():
        # Complex numbers have no order, so their moduli stand in.
        return Range(float(np.abs(given).min()), float(np.abs(given).max()))
    return Range()


def _through(op: Any, of: Callable[[Any], Range]) -> Range:
    if not op.ins or any(jnp.issubdtype(v.dtype, jnp.complexfloating) for v in op.ins):
        return Range(0, max(op.outs[0].shape)) if op.name == "iota" else Range()
    if op.name in _FIXED:
        return _FIXED[op.name]
    if op.name in _PICKS:
        ranges = [of(v) for v in op.ins[_PICKS[op.name]]]
        return Range(min(r.low for r in ranges), max(r.high for r in ranges))
    if op.name == "neg":
        return Range(-of(op.ins[0]).high, -of(op.ins[0]).low)
    if op.name == "div" and _is_sum_of(op.ins[1], op.ins[0]) and of(op.ins[0]).low >= 0:
        return Range(0, 1)
    if op.name in _CORNERS and all(of(v).is_finite for v in op.ins):
        x, y = map(of, op.ins)
        if not (op.name == "div" and y.has_zero):
            corners = [_CORNERS[op.name](float(a), float(b)) for a in x for b in y]
            return Range(min(corners), max(corners))
    return Range()


def _is_sum_of(total: Any, x: Any) -> bool:
    """Whether `total` is `x.sum(axes, keepdims=True)`."""
    spread = made_by(total, "broadcast_in_dim")
    summing = spread and made_by(spread.ins[0], "reduce_sum")
    if not summing or summing.ins[0] is not x:
        return False
    return list(spread.params["broadcast_dimensions"]) == [d for d in range(x.ndim) if d not in summing.params["axes"]]
