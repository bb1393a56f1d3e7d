"""Batch norm with fixed statistics, applied to a convolution's weights instead of its output.

This saves a pass over each feature map, and two in the backward pass. The state dict keeps its
keys, and gradients reach the norm's parameters.
"""

from collections import Counter
from contextlib import ExitStack

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.autograd.graph import Node


class FoldedNorm(nn.Module):
    """Holds the state of `norm` for a FoldedConv2d, and applies only timm's activation in it."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self.act: nn.Module = getattr(norm, "act", nn.Identity())

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.act(input)
        return output


class FoldedConv2d(nn.Conv2d):
    """A convolution whose output (N, C, H, W) is already normalized by `norm`."""

    norm: FoldedNorm

    def forward(self, input: Tensor) -> Tensor:
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        weight = self.weight * scale.view(-1, 1, 1, 1)
        output: Tensor = self._conv_forward(input, weight, norm.bias - mean * scale)
        return output


def fold_batch_norm(encoder: nn.Module, example_input: Tensor) -> None:
    """Fold, in place, each batch norm that is the only consumer of a convolution's output.

    Args:
        encoder: A module that stays in evaluation mode.
        example_input: Images (N, C, H, W) with which the graph of `encoder` is traced.
    """
    if not any(map(_is_foldable, encoder.modules())):
        return
    names = {module: name for name, module in encoder.named_modules()}
    for conv, norm in _find_foldable_pairs(encoder, example_input):
        encoder.set_submodule(names[norm], folded_norm := FoldedNorm(norm).eval())
        conv.__class__ = FoldedConv2d
        vars(conv)["norm"] = folded_norm  # As a submodule, it would be in the state dict twice.


def _is_foldable(module: nn.Module) -> bool:
    # Other subclasses may override `forward`.
    is_known = type(module) in (nn.BatchNorm2d, BatchNormAct2d)
    return is_known and bool(module.affine and module.track_running_stats)


def _find_foldable_pairs(
    encoder: nn.Module, example_input: Tensor
) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    outputs: list[tuple[Node, nn.Conv2d]] = []
    inputs: list[tuple[Node, nn.BatchNorm2d]] = []
    name_counts = Counter(module for _, module in encoder.named_modules(remove_duplicate=False))
    with ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        for layer in (module for module, count in name_counts.items() if count == 1):
            if type(layer) is nn.Conv2d:
                hook = layer.register_forward_hook(lambda m, _, y: outputs.append((y.grad_fn, m)))
                hooks.enter_context(hook)
            elif _is_foldable(layer):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda m, x: inputs.append((x[0].grad_fn, m)))
                )
        consumer_counts = _count_consumers(encoder(example_input.clone().requires_grad_()).grad_fn)
    call_counts, convs = Counter(module for _, module in (*outputs, *inputs)), dict(outputs)
    return [
        (conv, norm)
        for node, norm in inputs
        if (conv := convs.get(node))
        and consumer_counts[node] == call_counts[norm] == call_counts[conv] == 1
    ]


def _count_consumers(root: Node) -> Counter[Node]:
    """Count, for each node of the autograd graph, the nodes that take its result."""
    counts: Counter[Node] = Counter()
    pending = [root]
    while pending:
        for source, _ in pending.pop().next_functions:
            if source is not None:
                counts[source] += 1
                if counts[source] == 1:
                    pending.append(source)
    return counts
