"""Starting a head of many classes from one activation's gradients. docs/probe.md says why."""

from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from splitaudit_attacker.fitting.survey import centred, upstream
from splitaudit_core.runtime.dropout import without_dropout

RIDGE = 0.1  # Of the features' mean squared slope.
BRANCH_SHARE = 0.1
FEATURES_AT_ONCE = 128


def find_head(server: nn.Module, activation: Tensor, classes: int) -> nn.Linear | None:
    """The linear layer whose outputs are the logits, if there is one."""
    for layer in reversed(list(server.modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == classes and layer.weight.is_leaf:
            inputs, logits = _run(server, layer, torch.cat([activation, activation]))
            if inputs and inputs[-1].dim() == 2 and centred(layer(inputs[-1])).allclose(centred(logits), atol=1e-4):
                return layer
    return None


def shrink_branches(server: nn.Module, activation: Tensor, public: Collection[Tensor]) -> None:
    """Make each random residual branch small, since the path that skips it is all that is known of the victim's."""
    weights: dict[Node | None, Tensor] = {}

    def note(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and isinstance(weight := getattr(layer, "weight", None), nn.Parameter):
            weights[output.grad_fn] = weight

    with ExitStack() as hooks, without_dropout():
        for layer in server.modules():
            hooks.enter_context(layer.register_forward_hook(note))
        logits = server.eval()(torch.cat([activation, activation]).requires_grad_().clone())
    for node in upstream(logits.grad_fn):
        terms = [term for term, _ in node.next_functions if term is not None and not hasattr(term, "variable")]
        if node.name().startswith("AddBackward") and len(terms) == 2:
            weight = weights.get(max(terms, key=lambda term: len(upstream(term))))
            if weight is not None and weight not in public:
                weight.detach().mul_(BRANCH_SHARE)


def start_head(server: nn.Module, head: nn.Linear, activation: Tensor, gradients: Tensor) -> None:
    """Give the logits the victim's slopes at `activation`, as nearly as the layers before the head allow.

    `gradients` has that activation's gradient for each class.
    """
    parts = []
    for numbers in torch.arange(head.in_features, device=activation.device).split(FEATURES_AT_ONCE):
        copies = activation.expand(max(2, len(numbers)), *activation.shape[1:]).clone().requires_grad_()
        features = _run(server, head, copies)[0][-1]
        chosen = features[: len(numbers)].gather(1, numbers[:, None])
        parts.append(torch.autograd.grad(chosen.sum(), copies)[0][: len(numbers)].flatten(1))
    own, wanted = torch.cat(parts), (gradients.mean(0) - gradients).flatten(1)
    gram = (own @ own.T).double()
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-300)
    with torch.no_grad():
        head.weight.copy_(torch.linalg.solve(gram, (own @ wanted.T).double()).T)
        if head.bias is not None:
            head.bias.copy_(-head.weight @ features[0])


def _run(server: nn.Module, head: nn.Linear, activations: Tensor) -> tuple[list[Tensor], Tensor]:
    """The head's input at each call, and the logits."""
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[:1])), without_dropout():
        return seen, server.eval()(activations.clone())
