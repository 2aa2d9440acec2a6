"""What the cluster's nodes can hold."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from opdiff.errors import Refusal
from opdiff.settings import Backend

Node = dict[str, Any]


def bundle(backend: Backend) -> dict[str, float]:
    """What one worker reserves. Ray marks an accelerator type by a resource of which a sliver is asked."""
    kind = {f"accelerator_type:{backend.accelerator_type}": 0.001} if backend.accelerator_type else {}
    return {backend.resource: float(backend.chips), **kind}


def describe(backend: Backend) -> str:
    kind = f" of type {backend.accelerator_type}" if backend.accelerator_type else ""
    return f"{backend.chips} {backend.resource}{kind}"


def capacity(nodes: Sequence[Node], backend: Backend) -> int:
    """Counted node by node: chips on two nodes cannot serve one worker."""
    wanted = bundle(backend)
    fitting = [
        node
        for node in nodes
        if node["Alive"] and all(node["Resources"].get(name, 0) >= amount for name, amount in wanted.items())
    ]
    if backend.resource == "TPU":
        _refuse_multi_host(fitting)
    return sum(int(node["Resources"][backend.resource] // backend.chips) for node in fitting)


def _refuse_multi_host(nodes: Sequence[Node]) -> None:
    for node in nodes:
        topology = node.get("Labels", {}).get("ray.io/tpu-topology", "1")
        # A host holds at least four of a multi-host slice's chips, even if Ray was told of fewer.
        if math.prod(map(int, topology.split("x"))) > max(node["Resources"]["TPU"], 4):
            raise Refusal(
                f"node {node['NodeManagerHostname']} is one host of a multi-host TPU slice ({topology}), "
                "whose hosts must all run the same program. Use single-host TPUs; "
                "backend.accelerator_type picks them."
            )


def offer(nodes: Sequence[Node]) -> str:
    """What the cluster has, for a refusal."""
    total: Counter[str] = Counter()
    for node in nodes:
        total.update(node["Resources"] if node["Alive"] else {})
    kinds = [name.removeprefix("accelerator_type:") for name in total if name.startswith("accelerator_type:")]
    counts = ", ".join(f"{total[name]:g} {name}" for name in ("CPU", "GPU", "TPU"))
    return counts + (f" (types: {', '.join(sorted(kinds))})" if kinds else "")
