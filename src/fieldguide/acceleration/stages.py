"""Splits a network into a sequence of stages, each with one input and one output."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

Stage = Callable[[Tensor], Tensor]


class _EncoderTracer(fx.Tracer):
    traced_func_name = "forward_features"

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.BatchNorm2d) or not list(m.children())


def split_into_stages(network: Any) -> list[Stage]:
    """Return functions whose composition is `network` in evaluation mode, or `network` alone."""
    if hasattr(network, "get_stages"):
        return list(network.get_stages())
    if not hasattr(network, "classify_feature_map") or network.earlier_blocks:
        return [network]
    try:
        traced = fx.GraphModule(network.encoder, _EncoderTracer().trace(network.encoder))
    except Exception:  # Data-dependent control flow makes the tracer raise almost any type.
        return [network]
    return [*_split_graph(traced), network.classify_feature_map]


def _split_graph(traced: fx.GraphModule) -> list[Stage]:
    """Split after each node whose value is the only one that later nodes use."""
    input_node, *nodes, _ = traced.graph.nodes
    stages: list[Stage] = []
    graph = fx.Graph()
    copies = {input_node: graph.placeholder("x")}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        live_nodes = [each for each in copies if any(user not in copies for user in each.users)]
        if live_nodes == [node]:
            graph.output(copies[node])
            stages.append(fx.GraphModule(traced, graph))
            graph = fx.Graph()
            copies = {node: graph.placeholder("x")}
    return stages
