"""Attention over a sequence that is sharded: the queries stay, and the keys and values come by.

With no mask they go once round the ring. Under a causal mask they do too, once the work is balanced. In a window, only
the keys that a block can see are sent: its halo. Gradients follow their keys, and then go home.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdist._attention.operands import (
    Arrays,
    AttentionKernel,
    Scores,
    added,
    dim_of,
    merged,
    no_keys,
    part,
    with_part,
    zero_gradients,
)
from jdist._layout.grid import ceil_div
from jdist._reshard.blocks import resize_dim

TRAVELLING = ("k", "v", "d_k", "d_v")


class RingSweep(NamedTuple):
    """For each hop in turn, the `queries` of device i see the `keys` of the block of device i - hop."""

    hops: range
    queries: range
    keys: range
    scores: Scores


def is_balanced(scores: Scores, devices: int) -> bool:
    """Whether blocks swap halves first. Otherwise the last device would do twice the mean of the work."""
    return devices > 1 and scores.left is None and scores.right == 0


@functools.lru_cache(maxsize=1024)
def sweeps(scores: Scores, devices: int, queries: int, keys: int) -> tuple[RingSweep, ...]:
    """For blocks of these lengths, which are equal if the scores are banded."""
    if not scores.is_banded or is_balanced(scores, devices):
        return (RingSweep(range(1, devices), range(queries), range(keys), scores.unbanded),) * (devices > 1)
    left, right = (devices * keys if limit is None else limit for limit in (scores.left, scores.right))

    def reach(hop: int) -> tuple[range, range, Scores]:
        shift = hop * keys
        rows = range(max(0, -shift - right), min(queries, keys - shift + left))
        columns = range(max(0, shift - left), min(keys, queries + shift + right))
        return rows, columns, scores.between(rows, range(columns.start - shift, columns.stop - shift))

    found = []
    for step, limit in ((1, left), (-1, right)):
        for seen, group in itertools.groupby(range(step, step * min(devices, ceil_div(limit, keys) + 1), step), reach):
            hops = list(group)
            found += [RingSweep(range(hops[0], hops[-1] + step, step), *seen)] if seen[0] and seen[1] else []
    return tuple(found)


class _Meeting(NamedTuple):
    """Some queries of this device, and some of the keys that it now has. Their starts may be traced."""

    row: Any
    rows: int
    column: Any  # Among those keys.
    columns: int
    position: Array  # Of the first of them, in the sequence.
    end: Any  # The position at which they turn into padding, if the band does not hide that.
    scores: Scores


class Ring(NamedTuple):
    """`k` and `v` are blocks, and any other array has all the keys. `length` is the number of those.

    `place` gives this device's index, and `permute` sends an array between pairs of those.

    When it is balanced, the device of rank r holds halves r and 2n - 1 - r of the sequence's 2n. Then a visiting block
    always has two quarters to compute. The late queries see all its early keys. If its rank is lower, so do the early
    queries; and if higher, the late queries see its late keys too.
    """

    kernel: AttentionKernel
    scores: Scores
    length: int
    devices: int
    place: Callable[[], Array]
    permute: Callable[[Array, Sequence[tuple[int, int]]], Array]

    def forward(self, x: Arrays, keep_keys: bool = False) -> tuple[Arrays, Any]:
        """The results, and with `keep_keys` what `backward` would send again: the blocks, and the balanced results."""
        queries, block, x = x["q"].shape[-4], x["k"].shape[-3], self._prepared(x)

        def visit(state: Arrays, blocks: Arrays, meetings: list[_Meeting]) -> Arrays:
            for it in meetings:
                found = self.kernel.forward(self._operands(x, blocks, it), it.scores)
                state = with_part(state, merged(part(state, "queries", it.row, it.rows), found), "queries", it.row)
            return state

        own, kept = {name: x[name] for name in ("k", "v")}, []
        state = visit(no_keys(x), own, self._meetings(None, 0, queries, block))
        for sweep in sweeps(self.scores, self.devices, queries, block):

            def step(state: Arrays, blocks: Arrays, hop: Any, sweep: RingSweep = sweep) -> Arrays:
                return visit(state, blocks, self._meetings(sweep, hop, queries, block))

            state, seen = self._circulate(sweep, step, state, self._sent(own, sweep), keeps=keep_keys)
            kept.append(seen)
        state["out"] = state["out"].astype(x["q"].dtype)
        return self._in_order(state, block), (kept, state) if keep_keys else None

    def backward(self, given: Arrays, wanted: tuple[str, ...], kept: Any = None) -> Arrays:
        queries, block, (seen, results) = given["q"].shape[-4], given["k"].shape[-3], kept or (None, {})
        x = self._prepared({name: array for name, array in given.items() if name not in results}) | results

        def visit(sums: Arrays, blocks: Arrays, meetings: list[_Meeting]) -> Arrays:
            for it in meetings:
                terms = self.kernel.backward(self._operands(x, blocks, it), it.scores, wanted)
                rows = part(sums, "queries", it.row, it.rows)
                for name, start in ((name, it.column if name in TRAVELLING else it.position) for name in rows):
                    new = added(part({name: rows[name]}, "keys", start, it.columns), terms)
                    rows = with_part(rows, new, "keys", start)
                sums = with_part(sums, rows, "queries", it.row)
            return sums

        own, sums, returns = {name: x[name] for name in ("k", "v")}, zero_gradients(x, wanted), []
        for i, sweep in enumerate(sweeps(self.scores, self.devices, queries, block)):

            def step(sums: Arrays, blocks: Arrays, hop: Any, sweep: RingSweep = sweep) -> Arrays:
                # The sums so far travel while this device works out its own terms.
                if not (isinstance(hop, int) and hop == sweep.hops[0]):
                    sums = sums | self._shifted(_of_keys(sums), sweep.hops.step)
                return visit(sums, blocks, self._meetings(sweep, hop, queries, block))

            sent = self._sent(own, sweep)
            found = sums | zero_gradients(sent, ("k", "v"))
            found = self._circulate(sweep, step, found, sent, seen and seen[i], first_apart=True)[0]
            narrow = {name: array.astype(x["k"].dtype) for name, array in _of_keys(found).items()}
            returns.append((sweep, self._shifted(narrow, -sweep.hops[-1])))
            sums = found | _of_keys(sums)
        sums = visit(sums, own, self._meetings(None, 0, queries, block))
        for sweep, terms in returns:
            sums = with_part(sums, added(self._sent(_of_keys(sums), sweep), terms), "keys", sweep.keys.start)
        found = self._in_order({name: array.astype(x[name[2:]].dtype) for name, array in sums.items()}, block)
        if "d_bias" in found:
            found["d_bias"] = resize_dim(found["d_bias"], found["d_bias"].ndim - 1, given["bias"].shape[-1])
        return found

    @property
    def _is_balanced(self) -> bool:
        return is_balanced(self.scores, self.devices)

    def _sent(self, blocks: Arrays, sweep: RingSweep) -> Arrays:
        return blocks if self._is_balanced else part(blocks, "keys", sweep.keys.start, len(sweep.keys))

    def _shifted(self, x: Arrays, by: int) -> Arrays:
        """Each device gets what the one `by` places before it holds. A window does not wrap around."""
        wraps, count = not self.scores.is_banded or self._is_balanced, self.devices
        pairs = [(i, (i + by) % count) for i in range(count) if wraps or 0 <= i + by < count]
        return {name: self.permute(array, pairs) for name, array in x.items()}

    def _circulate(
        self,
        sweep: RingSweep,
        visit: Callable[..., Any],
        state: Any,
        blocks: Arrays,
        kept: Any = None,
        *,
        keeps: bool = False,
        first_apart: bool = False,
    ) -> tuple[Any, Any]:
        """`visit(state, blocks, hop)`, where the hop is traced but for the last, and with `first_apart` the first.

        If it `keeps` the blocks, it also gives them, to be `kept` for another round with no permutes.
        """

        def step(carry: tuple[Any, Arrays], inputs: tuple[Any, Arrays | None]) -> tuple[Any, Arrays | None]:
            (state, arrived), (hop, known) = carry, inputs
            # A block is sent on before it is used, so that the two can overlap.
            following = arrived if known else self._shifted(arrived, sweep.hops.step)
            return (visit(state, known or arrived, hop), following), arrived if keeps else None

        earlier, last = kept or (None, self._shifted(blocks, sweep.hops[0]))
        hops = sweep.hops[:-1]
        if first_apart and hops:
            state, last = step((state, last), (hops[0], jax.tree.map(lambda x: x[0], earlier)))[0]
            hops, earlier = hops[1:], jax.tree.map(lambda x: x[1:], earlier)
        if hops:
            numbers = hops.start + hops.step * lax.iota("int32", len(hops))
            (state, last), earlier = lax.scan(step, (state, last), (numbers, earlier))
        return visit(state, last, sweep.hops[-1]), (earlier, last)

    def _meetings(self, sweep: RingSweep | None, hop: Any, queries: int, block: int) -> list[_Meeting]:
        """With the keys from `hop` devices back, or with no sweep, the device's own."""
        if self._is_balanced:
            return list(self._of_halves(sweep, hop, block))
        _, rows, columns, scores = sweep or (0, range(queries), range(block), self.scores.between(*[range(block)] * 2))
        source = self.place() - hop
        is_uneven = self.length < block * self.devices and self.scores.right != 0
        end: Any = self.length if is_uneven else None
        if self.scores.is_banded and sweep:
            end = jnp.where((source >= 0) & (source < self.devices), self.length, 0)
        position = source % self.devices * block + columns.start
        return [_Meeting(rows.start, len(rows), 0, len(columns), position, end, scores)]

    def _of_halves(self, sweep: RingSweep | None, hop: Any, block: int) -> Iterator[_Meeting]:
        half, rank, plain = ceil_div(block, 2), self._rank(hop), self.scores.unbanded
        pairs: list[tuple[Any, Any, Scores]] = [(0, 0, self.scores), (1, 0, plain), (1, 1, self.scores)]
        if sweep:
            late = (rank > self._rank(0)).astype(rank.dtype)
            pairs = [(1, 0, plain), (late, late, plain)]
        for ours, theirs, scores in pairs:
            device, is_second = jnp.divmod(jnp.where(theirs, 2 * self.devices - 1 - rank, rank), 2)
            # A block of odd length has a key of padding after it. Other padding comes after all the queries.
            end = (device + 1) * block if block % 2 else None
            yield _Meeting(ours * half, half, theirs * half, half, device * block + is_second * half, end, scores)

    def _rank(self, hop: Any) -> Array:
        index = (self.place() - hop) % self.devices
        return jnp.minimum(2 * index, 2 * self.devices - 1 - 2 * index)

    def _operands(self, x: Arrays, blocks: Arrays, it: _Meeting) -> Arrays:
        resident = {name: array for name, array in x.items() if name not in blocks}
        found = part(part(resident, "queries", it.row, it.rows), "keys", it.position, it.columns)
        return limited(found | part(blocks, "keys", it.column, it.columns), it.position, it.end)

    def _prepared(self, x: Arrays) -> Arrays:
        """With room for every slice of the keys, and balanced."""
        block, found = x["k"].shape[-3], {}
        for name, array in x.items():
            if name not in TRAVELLING and (dim := dim_of(name, array, "keys")) is not None:
                array = resize_dim(array, dim, self.devices * block + (block % 2 if self._is_balanced else 0))
            if self._is_balanced and (dim := _sharded_dim(name, array)) is not None:
                own, other = jnp.split(resize_dim(array, dim, block + block % 2), 2, dim)
                array = jnp.concatenate(self._sorted(own, self._swapped(other)), dim)
            found[name] = array
        return found

    def _in_order(self, x: Arrays, block: int) -> Arrays:
        found = dict(x)
        for name, array in x.items():
            if self._is_balanced and (dim := _sharded_dim(name, array)) is not None:
                own, other = self._sorted(*jnp.split(array, 2, dim))
                found[name] = resize_dim(jnp.concatenate([own, self._swapped(other)], dim), dim, block)
        return found

    def _swapped(self, half: Array) -> Array:
        """Device i keeps half 2i, and swaps its other one for half 2n - 1 - 2i."""
        return self.permute(half, [(i, self.devices - 1 - i) for i in range(self.devices)])

    def _sorted(self, own: Array, other: Array) -> list[Array]:
        return jax.tree.map(functools.partial(lax.select, 2 * self.place() < self.devices), [own, other], [other, own])


def _of_keys(sums: Arrays) -> Arrays:
    return {name: sums[name] for name in ("d_k", "d_v")}


def _sharded_dim(name: str, x: Array) -> int | None:
    return dim_of(name, x, "keys" if name in TRAVELLING else "queries")


def limited(x: Arrays, position: Any, end: Any) -> Arrays:
    """For keys that start at `position` in the sequence, and are padding from `end` on, if that is not None."""
    if "lengths" in x:
        end = x["lengths"] if end is None else jnp.minimum(x["lengths"], end)
    if end is None:
        return x
    lengths = jnp.clip(end - position, 0, x["k"].shape[-3]).astype("int32")
    return x | {"lengths": jnp.broadcast_to(lengths, x["q"].shape[:-4])}
