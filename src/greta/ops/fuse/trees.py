"""Taking the tensors out of nested tuples, lists and dicts, and putting others in their places."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, TypeAlias

# A tree's structure without its tensors, like JAX's treedef. It is None for a tensor, (type, keys,
# the items' frames) for a container, and (type, None, value, text) for any other value, where a
# float's text tells 0.0 from -0.0.
Frame: TypeAlias = tuple[Any, ...] | None


def flatten(tree: Any, kinds: tuple[type, ...], leaves: list[Any]) -> Frame:
    """The tree's frame. Values that are instances of `kinds` are appended to `leaves`."""
    kind = type(tree)
    if isinstance(tree, kinds):
        leaves.append(tree)
        return None
    if kind is dict:
        return kind, tuple(tree), tuple([flatten(x, kinds, leaves) for x in tree.values()])
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return kind, (), tuple([flatten(x, kinds, leaves) for x in tree])
    return kind, None, tree, isinstance(tree, float) and repr(tree)


def rebuild(frame: Frame, leaves: Iterator[Any]) -> Any:
    if frame is None:
        return next(leaves)
    kind, keys, contents, *_ = frame
    if keys is None:
        return contents
    items = [rebuild(each, leaves) for each in contents]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def has_numbers(frame: Frame) -> bool:
    if frame is None:
        return False
    _, keys, contents, *_ = frame
    return isinstance(contents, Real) if keys is None else any(map(has_numbers, contents))
