"""Puts a model back as it was, after tracing and checking have run it."""

from collections import deque
from typing import Any

import torch
from torch import nn


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        attributes = [value for module in modules for value in vars(module).values()]
        tables: list[Any] = [*map(vars, modules), *(v for v in attributes if isinstance(v, dict))]
        self._tables = [(table, dict(table)) for table in tables]
        self._collections = [(v, list(v)) for v in attributes if isinstance(v, list | deque | set)]
        tensors = {id(v): v for table in tables for v in table.values() if torch.is_tensor(v)}
        self._tensors = [
            (t, t.detach().clone(), t.requires_grad)
            for t in tensors.values()
            if t.is_leaf and not t.is_meta and t.layout == torch.strided
        ]
        copies = {id(tensor): values for tensor, values, _ in self._tensors}
        self.state = {name: copies[id(t)] for name, t in state_of(model).items() if id(t) in copies}

    def changes_in(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """Copies of its parameters and buffers that are not what the model's were."""
        return {
            name: tensor.detach().clone()
            for name, tensor in state_of(module).items()
            if name in self.state and not same_values(tensor, self.state[name])
        }

    def has_same_values(self) -> bool:
        return all(same_values(tensor, values) for tensor, values, _ in self._tensors)

    def _take_out_of_graphs(self) -> None:
        """Writing a value that has a gradient puts a buffer into that value's graph.

        A view cannot be detached in place, so another tensor on the same memory takes its place.
        """
        new = {
            id(t): t.detach() if t._is_view() else t.detach_()
            for t, _, _ in self._tensors
            if not t.is_leaf
        }
        for _, entries in self._tables:
            entries.update({key: new[id(old)] for key, old in entries.items() if id(old) in new})
        self._tensors = [(new.get(id(t), t), values, flag) for t, values, flag in self._tensors]

    def restore(self) -> None:
        self._take_out_of_graphs()
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        for items, old in self._collections:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(old)
        for tensor, values, requires_grad in self._tensors:
            tensor.requires_grad_(requires_grad)
            if tensor.shape != values.shape:
                tensor.data = values.clone()
            elif not same_values(tensor, values):
                tensor.data.copy_(values)


def state_of(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """NaN equals NaN."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) or a.is_meta:
        return a is b
    return bool(torch.equal(a, b) or ((a == b) | ((a != a) & (b != b))).all())
