"""How the time to trace, plan and emit grows with the program: `python -m benchmarks.scaling`."""

import jdist
from benchmarks import strategies
from benchmarks.common import print_table, seconds
from jdist._cli import gpt


def measure(layers):
    args, reports = strategies.distributed("fsdp_tp", strategies.shapes(gpt.Sizes(layers=layers))), []
    best = min(seconds(lambda: reports.append(len(jdist.explain(gpt.step, *args).jaxpr.eqns))) for _ in range(3))
    return layers, reports[0], best


if __name__ == "__main__":
    rows = [measure(layers) for layers in (3, 30)]
    print_table(("Layers", "Equations", "Seconds", "Ratio"), [(*row, row[2] / rows[0][2]) for row in rows])
