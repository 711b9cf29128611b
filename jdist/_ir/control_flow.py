"""Reads loops, branches, barriers and calls into scopes, with a link node for each value that crosses an edge."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jdist._compat import opened, scan_counts
from jdist._ir.builder import computed
from jdist._ir.graph import Control, Node, Scope, Value
from jdist._ir.inliner import At, Inliner
from jdist._trace.notes import Trips

# What a while loop is taken to run, when its reshards are weighed against those outside it.
WHILE_TRIPS = 16


class _Reader:
    """One control that is being read."""

    def __init__(self, importer: Inliner, name: str, at: At, bodies: int, trips: int | None = None) -> None:
        counted = at.scope.counted * (1 if name == "while" else trips or 1)
        scopes = (Scope(at.scope, at.scope.trips * (trips or 1), trips is not None, counted) for _ in range(bodies))
        self.importer, self.at, self.control = importer, at, Control(name, tuple(scopes))
        self._first = len(importer.nodes)

    def link(self, name: str, ins: Sequence[Value], outs: Sequence[Value], scope: Scope) -> tuple[Value, ...]:
        return self.importer.add(Node(name, tuple(ins), tuple(outs), scope, self.at.source, control=self.control)).outs

    def passed(self, name: str, x: Value, scope: Scope) -> Value:
        (out,) = self.link(name, [x], [computed(x, scope)], scope)
        return self.importer.note(out, self.importer.layouts.get(x), x in self.importer.on_submesh)

    def call(self, jaxpr: Any, args: Sequence[Value], body: int) -> list[Value]:
        return self.importer.call(jaxpr, args, self.at._replace(scope=self.control.bodies[body]))

    def carried(self, variables: Sequence[Any]) -> list[list[Value]]:
        """For each carry, its value in each body and after the loop."""
        scopes = [*self.control.bodies, self.at.scope]
        return [[self.importer.value(var.aval, scope) for scope in scopes] for var in variables]

    def close(self, carries: Any = (), primitive: Any = None, **params: Any) -> None:
        """`carries` has the first, the next and the carried values of each. Their links go before the bodies."""
        links = [
            Node("carry", (first, following), tuple(values), values[0].scope, self.at.source, control=self.control)
            for first, following, values in carries
        ]
        self.importer.nodes[self._first : self._first] = links
        name, at = self.control.name, self.at
        self.importer.add(Node(name, (), (), at.scope, at.source, primitive, params, control=self.control))


def _scan(importer: Inliner, eqn: Any, ins: list[Value], at: At) -> list[Value]:
    consts, count = scan_counts(eqn.params)
    loop = _Reader(importer, "scan", at, 1, max(1, eqn.params["length"]))
    variables, (body,) = opened(eqn.params["jaxpr"])[0].invars[consts:], loop.control.bodies
    carried, slices = loop.carried(variables[:count]), []
    for xs, var in zip(ins[consts + count :], variables[count:], strict=True):
        (x,), layout = loop.link("xs", [xs], [importer.value(var.aval, body)], at.scope), importer.layouts.get(xs)
        slices.append(importer.note(x, layout and layout.with_rank(x.ndim)))
    results = loop.call(eqn.params["jaxpr"], ins[:consts] + [values[0] for values in carried] + slices, 0)
    stacks = [
        loop.link("ys", [y], [importer.value(var.aval, at.scope)], at.scope)[0]
        for y, var in zip(results[count:], eqn.outvars[count:], strict=True)
    ]
    params = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    loop.close(zip(ins[consts:], results, carried, strict=False), **params)
    return [values[-1] for values in carried] + stacks


def _while(importer: Inliner, eqn: Any, ins: list[Value], at: At) -> list[Value]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    notes = (x.producer.params.get("note") for x in ins[:first] if x.producer)
    loop = _Reader(importer, "while", at, 2, next((n.count for n in notes if isinstance(n, Trips)), WHILE_TRIPS))
    carried, (body, test) = loop.carried(eqn.outvars), loop.control.bodies

    def goes_on(index: int) -> Value:
        return loop.call(eqn.params["cond_jaxpr"], ins[:first] + [values[index] for values in carried], index)[0]

    predicate = goes_on(1)
    # Under vmap each example has its own predicate. The loop runs while any holds, and the others keep their values.
    loop.link("predicate", importer.expand(jnp.any, [predicate], at._replace(scope=test)), [], test)
    results = loop.call(eqn.params["body_jaxpr"], ins[first:second] + [values[0] for values in carried], 0)
    if predicate.ndim:
        running = goes_on(0)
        pairs = zip(results, carried, strict=True)
        results = [importer.expand(_kept, [running, new, old[0]], at._replace(scope=body))[0] for new, old in pairs]
    loop.close(zip(ins[second:], results, carried, strict=True), vmapped=bool(predicate.ndim))
    return [values[-1] for values in carried]


def _kept(running: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)


def _branches(reader: _Reader, jaxprs: Sequence[Any], ins: Sequence[Value], eqn: Any) -> list[Value]:
    results = [
        reader.call(jaxpr, [reader.passed("enter", x, body) for x in ins], i)
        for i, (jaxpr, body) in enumerate(zip(jaxprs, reader.control.bodies, strict=True))
    ]
    return [
        reader.link("exit", values, [reader.importer.value(var.aval, reader.at.scope)], reader.at.scope)[0]
        for var, *values in zip(eqn.outvars, *results, strict=True)
    ]


def _cond(importer: Inliner, eqn: Any, ins: list[Value], at: At) -> list[Value]:
    # Mosaic compiles only the bodies of kernels. `jnp.diag` has a branch for it, which multiplies by a whole mask.
    if eqn.params.get("branches_platforms") == (("mosaic",), None):
        return importer.call(eqn.params["branches"][1], ins[1:], at)
    reader = _Reader(importer, "cond", at, len(eqn.params["branches"]))
    reader.link("predicate", ins[:1], [], at.scope)
    outs = _branches(reader, eqn.params["branches"], ins[1:], eqn)
    reader.close(platforms=eqn.params.get("branches_platforms"))
    return outs


def _kept_call(importer: Inliner, eqn: Any, ins: list[Value], at: At) -> list[Value]:
    """A call that tells the compiler something about its body, so that it must still be a call on blocks."""
    reader = _Reader(importer, "call", at, 1)
    outs = _branches(reader, [eqn.params["jaxpr"]], ins, eqn)
    reader.close(primitive=eqn.primitive, **eqn.params | {"jaxpr": None})
    return outs


def _barrier(importer: Inliner, eqn: Any, ins: list[Value], at: At, remat: bool = False) -> list[Value]:
    reader = _Reader(importer, "barrier", at, 0)
    outs = [reader.passed("hold", x, at.scope) for x in ins]
    reader.close(remat=remat)
    return outs


def _remat(importer: Inliner, eqn: Any, ins: list[Value], at: At) -> list[Value]:
    importer.saves_memory = True
    if eqn.params["differentiated"] and np.any(eqn.params["prevent_cse"]):
        ins = _barrier(importer, eqn, ins, at, remat=True)
    return importer.call(eqn.params["jaxpr"], ins, at)


def _linear_solve(importer: Inliner, eqn: Any, ins: list[Value], at: At) -> list[Value]:
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return importer.call(eqn.params["jaxprs"].solve, ins[start : start + lengths.solve] + ins[sum(lengths) :], at)


READERS: dict[str, Callable[..., Sequence[Value]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _remat,
    "optimization_barrier": _barrier,
    "custom_linear_solve": _linear_solve,
    "compute_on": _kept_call,
    "xla_metadata_call": _kept_call,
}
