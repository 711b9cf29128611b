"""What a graph's data flow says of its values: which are zero, which are weights, and which get a buffer."""

from collections.abc import Mapping

from jax import lax

from jdist._ir.graph import Graph, Node, Value
from jdist._rules.repeats import Repeats
from jdist._rules.rule import Rule

Rules = Mapping[Node, Rule | None]

# An operand with less than this share of a result's bytes, as a row's statistics have, is read from the cache.
_CACHED_SHARE = 1 / 64
_IN_16_BITS = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32)


def zeros(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for node in graph.nodes:
        found.update(v for v in node.ins if v.literal is not None and not any(v.literal.tobytes()))
        if node.traits.view and node.primitive and node.name not in ("to_local", "from_local") and node.ins[0] in found:
            found.add(node.outs[0])
    return found


def weights(graph: Graph) -> dict[Value, Node]:
    """For each value that is an input, or a cast, view or slice of one, that input. It is ready from the start."""
    origin = {node.outs[0]: node for node in graph.inputs}
    for node in graph.nodes:
        traits = node.traits
        arrays = [v for v in node.ins if v.ndim]
        passes = traits.view or traits.stores or (traits.selects and len(arrays) == 1) or node.name == "enter"
        if passes and node.ins[0] in origin and node.outs[0].ndim <= node.ins[0].ndim + 1:
            origin[node.outs[0]] = origin[node.ins[0]]
    return origin


def final_gradients(graph: Graph, rules: Rules) -> set[Value]:
    """What a backward pass makes that no product waits for, so that its reduction can run beside the rest."""
    awaited: set[Value] = set()
    size = -1
    while size != len(awaited):
        size = len(awaited)
        for node in reversed(graph.nodes):
            if ((rule := rules[node]) and rule.flops) or not awaited.isdisjoint(node.outs):
                awaited.update(node.ins)
    # What is made after the last product has nothing left to run beside, unless another trip follows.
    last = max((i for i, node in enumerate(graph.nodes) if (rule := rules[node]) and rule.flops), default=-1)
    # A carry's link stands before its loop's body, but gives the last value only after that.
    ends: dict[object, int] = {node.control: i for i, node in enumerate(graph.nodes) if node.control}
    backward = ((ends.get(node.control, i), node) for i, node in enumerate(graph.nodes) if node.is_backward)
    made = (v for i, node in backward for v in node.outs if i < last or v.scope.trips > 1)
    return {v for v in made if v not in awaited}


def rounded(graph: Graph, rules: Rules) -> set[Value]:
    """The results of elementwise ops that are only read by products which round their operands to 16 bits.

    The GPU compiler stores them rounded. `jax.nn.dot_product_attention` has such products.
    """
    operands = {v for node in graph.nodes if node.params.get("precision") in _IN_16_BITS for v in node.ins}
    return {
        v
        for v in operands
        if v.dtype.itemsize > 2
        and v.producer
        and (rule := rules[v.producer])
        and (rule.pointwise and not v.producer.traits.view)
        and all(user.params.get("precision") in _IN_16_BITS for user, _ in graph.uses(v))
    }


def buffers(graph: Graph, rules: Rules) -> set[Value]:
    """The values that XLA is taken to write to memory. It computes the others inside the loops of their users."""
    found: set[Value] = set()
    views: set[Value] = set()
    fed: dict[Value, dict[Value, None]] = {}  # The buffers that a fused value is computed from.
    repeated = _repeated(graph, rules)

    def is_loop(node: Node) -> bool:
        rule = rules[node]
        return bool(rule and not rule.flops and not node.control and node.traits.fuses and node.outs)

    def readers(value: Value) -> set[Node]:
        users = (user for user, _ in graph.uses(value))
        return {reader for user in users for reader in (readers(user.outs[0]) if user.traits.identity else (user,))}

    for node in graph.nodes:
        sources = {source: None for v in node.ins for source in ([v] if v in found else fed.get(v, ()))}
        rule = rules[node]
        for value in node.outs:
            users = readers(value)
            if node.traits.identity:
                stored = node.ins[0] in found
                views.update(node.outs * (node.ins[0] in views))
            elif not is_loop(node) or not rule or rule.reduced or node.traits.in_place:
                stored = True
            elif node.traits.view and (node.ins[0] in found or node.ins[0] in views):
                # Even a product reads its operands through casts and transposes.
                stored = any(user.control or not user.outs for user in users)
                views.add(value)
            else:
                # XLA computes a value again for each user, as long as that reads no more than storing it would.
                read = sum(source.nbytes for source in sources if source.nbytes > _CACHED_SHARE * value.nbytes)
                costly = len(users) > 1 and read > 1.5 * value.nbytes
                stored = costly or (value in repeated and bool(sources)) or not all(map(is_loop, users))
            # A loop's operands are buffers, and so is all that its body reads from outside.
            if stored or (not node.traits.identity and any(user.scope is not node.scope for user in users)):
                found.add(value)
            else:
                fed[value] = sources
    return found | _kept_for_backward(graph, found)


def _repeated(graph: Graph, rules: Rules) -> set[Value]:
    repeats = Repeats()
    for node in reversed(graph.nodes):
        rule, traits = rules[node], node.traits
        if traits.shifts and rule and not rule.flops:
            repeats.shift(node.ins, node.outs, rule.reads)
        elif traits.view or (rule and rule.pointwise):
            repeats.compute(node.ins, node.outs, is_cheap=traits.steps == 1)
        else:
            repeats.read(node.ins)
    return repeats.stored


def _kept_for_backward(graph: Graph, stored: set[Value]) -> set[Value]:
    """The results of dear ops that a backward pass would otherwise compute again, from the `stored` values."""
    needed: set[Value] = set()
    kept: set[Value] = set()
    for node in reversed(graph.nodes):
        is_again = any(value in needed and value not in stored for value in node.outs)
        if is_again and node.traits.dear and not node.is_backward and node.outs[0].dtype.itemsize == 2:
            kept.update(node.outs)
        elif is_again or node.is_backward:
            needed.update(node.ins)
    return kept
