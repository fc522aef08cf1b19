"""A method's example inputs, and which of their sizes are free."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

# For the place of a tensor among the leaves, its new sizes by dimension.
NewSizes = Mapping[int, Mapping[int, int]]


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[Any]:
        return list(pytree.tree_leaves((self.args, self.kwargs)))

    def resized(self, sizes: NewSizes) -> "Example":
        """With tensors of its own, in which the rows repeat as far as they must."""
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        for place, leaf in enumerate(leaves):
            if not torch.is_tensor(leaf):
                continue
            leaves[place] = leaf.detach().clone()
            for dim, size in sizes.get(place, {}).items():
                rows = torch.arange(size, device=leaf.device) % max(leaf.shape[dim], 1)
                leaves[place] = leaves[place].index_select(dim, rows)
        return Example(*pytree.tree_unflatten(leaves, structure))


# An example, and torch.export's `dynamic_shapes` for it.
Attempt = tuple[Example, Any]
Accepts = Callable[[Example], bool]


def attempts_with_free_batch(example: Example, accepts: Accepts) -> list[Attempt]:
    """From the freest on. `accepts` says whether the model runs on an example."""
    tensors = {i: x for i, x in enumerate(example.leaves()) if torch.is_tensor(x) and x.dim() > 0}
    fixed: Attempt = (example.resized({}), None)
    if not tensors:
        return [fixed]
    # A size that no other dimension has, so that nothing fits by chance.
    taken = {size for x in tensors.values() for size in x.shape}
    rows = next(size for size in itertools.count(2) if size not in taken)
    first, *others = (i for i, x in tensors.items() if len(x) == len(next(iter(tensors.values()))))
    subsets = (
        (first, *chosen)
        for count in range(len(others), -1, -1)
        for chosen in itertools.combinations(others, count)
    )
    for batch in [*itertools.islice(subsets, 32), (first,)]:
        resized = example.resized({i: {0: rows} for i in batch})
        if not accepts(resized):
            continue
        # PyTorch takes a size of 1 for fixed. Any other may be the only one that the model allows.
        chosen = resized if len(tensors[first]) < 2 else example.resized({})
        return [(chosen, _free_rows(chosen, batch, dim)) for dim in (Dim("batch"), Dim.AUTO)] + [
            fixed
        ]
    return [fixed]


def _free_rows(example: Example, batch: tuple[int, ...], dim: Any) -> ShapesCollection:
    shapes, leaves = ShapesCollection(), example.leaves()
    for place in batch:
        shapes[leaves[place]] = {0: dim}
    return shapes


def attempts_with_shapes(
    example: Example, shapes: Any, method: Callable[..., Any], accepts: Accepts
) -> list[Attempt]:
    """With 2 for each free size that is 1, as far as the model allows."""
    given = inspect.signature(method).bind(*example.args, **example.kwargs).arguments
    given = {name: value for name, value in given.items() if name not in _catch_alls(method)}
    given |= example.kwargs
    specs = shapes if isinstance(shapes, dict) else dict(zip(given, shapes, strict=False))
    ones = {
        (id(tensor), dim % tensor.dim())
        for tensor, dim in _free_dims(given, specs)
        if tensor.shape[dim] == 1
    }
    for dims in (ones, {(key, dim) for key, dim in ones if dim == 0}):
        sizes = {
            place: {dim: 2 for key, dim in dims if key == id(leaf)}
            for place, leaf in enumerate(example.leaves())
        }
        if dims and accepts(example.resized(sizes)):
            return [(example.resized(sizes), shapes), (example.resized({}), shapes)]
    return [(example.resized({}), shapes)]


def _catch_alls(method: Callable[..., Any]) -> set[str]:
    return {
        p.name for p in inspect.signature(method).parameters.values() if p.kind == p.VAR_KEYWORD
    }


def _free_dims(value: Any, spec: Any) -> Iterator[tuple[Tensor, int]]:
    if not isinstance(spec, dict | tuple | list):
        return
    for key, inner in spec.items() if isinstance(spec, dict) else enumerate(spec):
        if torch.is_tensor(value):
            if not (inner is None or isinstance(inner, int) or inner == Dim.STATIC):
                yield value, key
        elif isinstance(value, dict | tuple | list):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _free_dims(items.get(key), inner)
