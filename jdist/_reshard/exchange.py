"""Any boxes to any boxes, in rounds of one permute each. A device receives only what it lacks."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from jdist._layout.grid import Axes, Shape
from jdist._reshard import blocks, wire
from jdist._reshard.steps import Send, Step

# A tile joins a round if it makes that round's buffer no more than this much larger.
_SLACK = 1.1


@dataclass(frozen=True)
class Tiles:
    """Tile i goes from `src[i]` in the block of `sender[i]` to `dst[i]` in the block of `receiver[i]`."""

    sender: np.ndarray
    receiver: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    extent: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "Tiles":
        return Tiles(*(column[which] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.sender)

    @property
    def shape(self) -> Shape:
        return tuple(self.extent.max(0).tolist())

    @property
    def is_local(self) -> bool:
        return bool((self.sender == self.receiver).all())


def exchange(
    have: np.ndarray,
    want: np.ndarray,
    axes: Axes,
    block: Shape,
    *,
    most_rounds: float = math.inf,
    groups: np.ndarray | None = None,
    fill: Any = 0,
) -> Step | None:
    """The step that gives each device along `axes` its box of `want`, or None if it takes too many rounds.

    Boxes are `[device, dim, (start, stop)]`, and a block starts where its box does. Devices send only within
    their `groups`. What nobody has becomes `fill`.
    """
    devices = len(have)
    tiles = _tiles(have, want, np.zeros(devices, int) if groups is None else groups)
    own = tiles.sender == tiles.receiver
    # A device's own tile is a local copy, unless rounds that others need anyway can carry it, which saves a mask.
    schedules = [_rounds(tiles, devices, most_rounds), _rounds(tiles[~own], devices, most_rounds)]
    if schedules[1] is not None and own.any():
        schedules[1].insert(0, tiles[own])
    found = [rounds for rounds in schedules if rounds is not None]
    if not found:
        return None

    def sizes(rounds: list[Tiles]) -> list[int]:
        return [math.prod(tiles.shape) for tiles in rounds if not tiles.is_local]

    rounds = min(found, key=lambda rounds: (sum(sizes(rounds)), len(sizes(rounds)), len(rounds)))

    def run(x: Array) -> Array:
        out = blocks.full(block, fill, x.dtype)
        for tiles in rounds:
            out = _run_round(tiles, x, out, axes, devices)
        return out

    sends = tuple(Send("permute", axes, size, devices) for size in sizes(rounds))
    buffers = (math.prod(block) + 2 * max(sizes(rounds), default=0),) if len(rounds) > 1 else tuple(sizes(rounds))
    return Step("exchange" if sends else "slice", axes, block, run, sends, buffers)


def _tiles(have: np.ndarray, want: np.ndarray, groups: np.ndarray) -> Tiles:
    """Each overlap of a wanted box with a held one, sent by the least busy of the devices that hold it."""
    holders = defaultdict(list)
    for device in np.flatnonzero((have[..., 1] > have[..., 0]).all(1)).tolist():
        holders[groups[device], have[device].tobytes()].append(device)
    replicas = list(holders.values())
    first = np.array([devices[0] for devices in replicas], int)
    overlaps = groups[:, None] == groups[first]
    for d in range(have.shape[1]):
        overlaps &= np.maximum(want[:, None, d, 0], have[first, d, 0]) < np.minimum(
            want[:, None, d, 1], have[first, d, 1]
        )
    receiver, box = np.nonzero(overlaps)
    origin = have[first[box], :, 0]
    start = np.maximum(want[receiver, :, 0], origin)
    extent = np.minimum(want[receiver, :, 1], have[first[box], :, 1]) - start
    own = np.array([r in replicas[b] for r, b in zip(receiver.tolist(), box.tolist(), strict=True)], bool)
    sender, load = receiver.copy(), np.bincount(receiver[own], minlength=len(have))
    for i in np.argsort(-extent.prod(1), kind="stable"):
        if not own[i]:
            sender[i] = min(replicas[box[i]], key=lambda s: (load[s], abs(s - receiver[i])))
            load[sender[i]] += 1
    return Tiles(sender, receiver, start - origin, start - want[receiver, :, 0], extent)


def _rounds(tiles: Tiles, devices: int, most: float) -> list[Tiles] | None:
    """Largest tiles first. Where all are alike the graph is regular, so that each matching is perfect."""
    rounds: list[Tiles] = []
    while len(tiles):
        if len(rounds) + max(np.bincount(tiles.sender).max(), np.bincount(tiles.receiver).max()) > most:
            return None
        sizes = tiles.extent.prod(1)
        fits = np.maximum(tiles.extent, tiles.extent[sizes.argmax()]).prod(1) <= _SLACK * sizes.max()
        chosen = np.zeros(len(tiles), bool)
        for share in (0.9, 0.45, 0):
            free = ~np.isin(tiles.sender, tiles.sender[chosen]) & ~np.isin(tiles.receiver, tiles.receiver[chosen])
            open_ = np.flatnonzero(fits & free & (sizes >= share * sizes.max()))
            if len(open_):
                pairs = tiles.sender[open_].astype(np.int32), tiles.receiver[open_].astype(np.int32)
                graph = csr_array((np.ones(len(open_), bool), pairs), shape=(devices, devices))
                chosen[open_] = maximum_bipartite_matching(graph, perm_type="column")[pairs[0]] == pairs[1]
        rounds.append(tiles[chosen])
        tiles = tiles[~chosen]
    return rounds


def _run_round(tiles: Tiles, x: Array, out: Array, axes: Axes, devices: int) -> Array:
    shape = tiles.shape

    def mine(owners: np.ndarray, column: np.ndarray) -> Any:
        table = np.zeros(devices, int)
        table[owners] = column
        return blocks.lookup(table, axes)

    # The round's window must lie inside both blocks, so a smaller tile may sit at an offset within it.
    src = np.minimum(tiles.src, np.subtract(x.shape, shape))
    dst = np.minimum(tiles.dst, np.subtract(out.shape, shape))
    piece = blocks.window(x, [mine(tiles.sender, column) for column in src.T], shape)
    if not tiles.is_local:
        piece = wire.permute(piece, axes, list(zip(tiles.sender.tolist(), tiles.receiver.tolist(), strict=True)))
    starts, offset = [mine(tiles.receiver, column) for column in dst.T], tiles.dst - dst
    keep = None if len(tiles) == devices else jnp.asarray(mine(tiles.receiver, np.ones(len(tiles)))) > 0
    for d, shift in enumerate((offset - (tiles.src - src)).T):
        if shift.any():
            piece = jnp.roll(piece, mine(tiles.receiver, shift), d)
        if (tiles.extent[:, d] < shape[d]).any():
            at = blocks.indices(shape[d], ()) - mine(tiles.receiver, offset[:, d])
            inside = blocks.along((at >= 0) & (at < mine(tiles.receiver, tiles.extent[:, d])), d, x.ndim)
            keep = inside if keep is None else keep & inside
    if keep is not None:
        piece = blocks.select(keep, piece, blocks.window(out, starts, shape))
    return blocks.paste(out, piece, starts)
