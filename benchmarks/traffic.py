"""The bytes that a device receives, read from the HLO that XLA compiled for CPU, by the ring model."""

import math
import re
from collections import defaultdict

KINDS = {
    "all-gather": "all_gather",
    "all-reduce": "all_reduce",
    "all-to-all": "all_to_all",
    "collective-permute": "permute",
    "reduce-scatter": "reduce_scatter",
}


def _result_bytes(types):
    arrays = re.findall(r"(pred|[a-z]+?(\d+))\w*\[([\d,]*)\]", types)
    return sum(max(int(bits or 8), 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for _, bits, dims in arrays)


def _devices_in_group(attributes):
    """XLA writes groups as lists, as an iota, or as axes of a mesh."""
    groups = attributes.partition("replica_groups=")[2]
    if groups.startswith("{{"):
        return len(groups[: groups.index("}")].split(","))
    if groups.startswith("["):
        return int(re.match(r"\[\d+,(\d+)", groups)[1])
    mesh, axes = re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups).groups()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
    return math.prod(int(part or sizes[name]) for name, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", axes))


def _received(kind, types, attributes):
    size = _result_bytes(types)
    if kind == "permute":
        return size
    n = _devices_in_group(attributes)
    return round(size * (n - 1) * {"reduce_scatter": 1, "all_reduce": 2 / n}.get(kind, 1 / n))


def collectives(compiled):
    """The kind and bytes of each collective that moves any. One in a loop is listed for each trip."""
    instructions, name = defaultdict(list), None
    for line in compiled.as_text().splitlines():
        if line.endswith("{") and not line.startswith(" "):
            name = "ENTRY" if line.startswith("ENTRY") else line.split()[0]
        elif parts := re.match(r"\s+(?:ROOT )?\S+ = (.*?) ([a-z][a-z-]*)\((.*)", line):
            instructions[name].append(parts.groups())

    def within(computation):
        for types, opcode, attributes in instructions[computation]:
            if opcode in KINDS:
                yield KINDS[opcode], _received(KINDS[opcode], types, attributes)
            elif opcode in ("while", "conditional", "call"):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
                for callee in re.findall(r"%[\w.-]+", attributes):
                    if callee in instructions:
                        yield from list(within(callee)) * int(trips[1] if trips else 1)

    return [(kind, size) for kind, size in within("ENTRY") if size]


def received(compiled):
    return sum(size for _, size in collectives(compiled))
