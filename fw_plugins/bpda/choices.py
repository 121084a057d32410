"""The soft form of a choice, such as ``argmax`` or ``topk``, and of what is done with its result.

An index has no gradient. So each index gets a probability for every value that it could have
taken, and whatever is looked up or counted with it becomes an expectation. Votes and nearest
neighbours then have a gradient, however they are written.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fw_plugins.bpda.smoothing import Smoothing

# A choice's scale is the distance from its best option to about this rank. The far options of a
# long list, such as a bank of neighbours, say nothing about the gaps near the top.
RIVALS = 16
# The most probabilities that one operation may compute. A larger choice stays hard.
MOST_WEIGHTS = 2**26


@dataclass(frozen=True)
class Choice:
    """A tensor of whole numbers, each entry of which is a distribution over ``options`` values.

    The distributions are computed only for the entries that are used, since a model often sorts
    thousands of distances and keeps five.

    Attributes:
        entries: Has the real tensor's shape, and numbers its entries.
        options: How many values each entry can take.
        weights_of: From entries' numbers to their probabilities, ``[..., options]``.
        values_of: From entries' numbers to their values, which broadcast against the weights.
        chosen: For the indices of ``topk`` as it gave them: the scores, and a soft mask of the
            chosen ones. That takes far less memory than a distribution for each rank.
    """

    entries: Tensor
    options: int
    weights_of: Callable[[Tensor], Tensor]
    values_of: Callable[[Tensor], Tensor]
    chosen: Callable[[], tuple[Tensor, Tensor]] | None = None

    @classmethod
    def of(cls, weights: Tensor, values: Tensor) -> "Choice":
        """Build a choice from probabilities and values that broadcast to ``[..., options]``."""
        weights, values = torch.broadcast_tensors(weights, values)
        options = weights.shape[-1]
        return cls(
            _numbered(weights[..., 0]),
            options,
            lambda entries: weights.reshape(-1, options)[entries],
            lambda entries: values.reshape(-1, options)[entries],
        )

    @classmethod
    def near(cls, value: Tensor) -> "Choice":
        """Read a relaxed whole number as a choice between the two whole numbers around it."""
        floor = value.detach().floor()
        share = value - floor
        return cls.of(
            torch.stack([1 - share, share], -1), torch.stack([floor, floor + 1], -1).long()
        )

    @property
    def is_affordable(self) -> bool:
        """Whether the probabilities of all entries fit in memory."""
        return self.entries.numel() * self.options <= MOST_WEIGHTS

    @property
    def weights(self) -> Tensor:
        """The probabilities of all entries."""
        if not self.is_affordable:
            raise ValueError("This choice has too many options to be relaxed.")
        return self.weights_of(self.entries)

    @property
    def values(self) -> Tensor:
        """The values of all entries."""
        return self.values_of(self.entries)

    def mean(self) -> Tensor:
        """Return each entry's expected value."""
        return (self.weights * self.values).sum(-1)

    def one_hot(self, count: int) -> Tensor:
        """Return the probability of each value from 0 to ``count - 1``, along a new last axis."""
        weights = self.weights
        places = self.values.long().clamp(0, count - 1).expand_as(weights)
        return weights.new_zeros(*weights.shape[:-1], count).scatter_add(-1, places, weights)


def _numbered(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)


def ranking(
    smoothing: Smoothing, x: Tensor, count: int, dim: int, *, largest: bool, keepdim: bool = True
) -> Choice:
    """Return the soft form of the indices of the first ``count`` entries of ``x`` in order.

    Being among the first r entries is a sigmoid around the midpoint of the r-th and the next. The
    probability of rank r is the difference of two such masks, so that ranks add up to a mask.
    """
    scores = (x if largest else -x).movedim(dim, -1)
    options = scores.shape[-1]
    top = scores.topk(min(options, max(RIVALS, 2 * count))).values
    rivals = top.detach()[..., : RIVALS if count == options else None].nan_to_num(0, 0, 0)
    scaled = scores / smoothing.step_width(scores, (rivals[..., :1] - rivals[..., -1:]).abs())
    rows = scaled.reshape(-1, options)
    top = rows.topk(min(options, count + 1)).values
    # No entry lies above the first cut, and all lie above the one after the last entry.
    cuts = functional.pad((top[:, :-1] + top[:, 1:]) / 2, (1, 1))

    def among_first(row: Tensor, number: Tensor) -> Tensor:
        mask = (rows[row] - cuts[row, number][..., None]).sigmoid()
        mask = mask.masked_fill((number == options)[..., None], 1)
        return mask * (number / mask.sum(-1).clamp_min(0.5))[..., None]

    def weights_of(entries: Tensor) -> Tensor:
        row, rank = entries // count, entries % count
        if count == 1:
            return rows[row].softmax(-1)
        return among_first(row, rank + 1) - among_first(row, rank)

    def chosen() -> tuple[Tensor, Tensor]:
        mask = (rows - cuts[:, count, None]).sigmoid()
        return x, mask.view(scores.shape).movedim(-1, dim)

    entries = _numbered(scores[..., :count]).movedim(-1, dim)
    entries = entries if keepdim else entries.squeeze(dim)
    values = torch.arange(options, device=x.device)
    return Choice(entries, options, weights_of, lambda _: values, chosen)


# Each function below takes the operation, its real result, and its arguments in their soft forms.
Operation = Callable[..., Any]


def _rearranged(operation: Operation, real: Any, choice: Choice, *args: Any, **kwargs: Any) -> Any:
    entries = operation(choice.entries, *args, **kwargs)
    if isinstance(entries, Tensor):
        return replace(choice, entries=entries, chosen=None)
    return tuple(replace(choice, entries=part, chosen=None) for part in entries)


def _joined(
    operation: Operation, real: Tensor, parts: Sequence[Any], *args: Any, **kwargs: Any
) -> Choice:
    numbers, first = [], 0
    for part in parts:
        numbers.append(first + _numbered(part.entries))
        first += part.entries.numel()
    weights = torch.cat([part.weights.reshape(-1, part.options) for part in parts])
    values = torch.cat(
        [part.values.expand(*part.entries.shape, -1).reshape(-1, part.options) for part in parts]
    )
    return replace(Choice.of(weights, values), entries=operation(numbers, *args, **kwargs))


def _elementwise(operation: Operation, real: Tensor, *args: Any, **kwargs: Any) -> Choice | Tensor:
    """Apply the operation to every option. Two choices are taken to be independent."""
    choices = [arg for arg in args if isinstance(arg, Choice)]
    if len(choices) == 2:
        one, other = choices
        weights = (one.weights[..., None] * other.weights[..., None, :]).flatten(-2)
        values = operation(
            *torch.broadcast_tensors(one.values[..., None], other.values[..., None, :])
        )
        values = values.flatten(-2)
    else:
        weights = choices[0].weights
        values = operation(*map(_per_option, args), **kwargs)
    result = Choice.of(weights, values)
    return result.mean() if real.is_floating_point() or real.dtype == torch.bool else result


def _per_option(value: Any) -> Any:
    if isinstance(value, Choice):
        return value.values.clone()
    return value[..., None] if isinstance(value, Tensor) else value


def _either(operation: Operation, real: Tensor, *args: Any) -> Choice:
    condition, one, other = (args[1], args[0], args[2]) if operation is Tensor.where else args
    share = condition[..., None].float()
    weights = [share * one.weights, (1 - share) * other.weights]
    values = [one.values.expand_as(weights[0]), other.values.expand_as(weights[1])]
    return Choice.of(torch.cat(weights, -1), torch.cat(values, -1))


def _one_hot(operation: Operation, real: Tensor, choice: Choice, *_: Any, **__: Any) -> Tensor:
    return choice.one_hot(real.shape[-1])


def _bincount(
    operation: Operation, real: Tensor, choice: Choice, weights: Any = None, minlength: int = 0
) -> Tensor:
    votes = choice.one_hot(len(real))
    return votes.sum(0) if weights is None else weights.to(votes.dtype) @ votes


def _mode(
    operation: Operation, real: Any, choice: Choice, dim: int = -1, keepdim: bool = False
) -> tuple[Choice, None]:
    """The most frequent value is relaxed to that of a random voter, which keeps their order."""
    dim %= choice.entries.ndim
    weights = choice.weights / choice.entries.shape[dim]
    merged = (
        part.movedim(dim, -2).flatten(-2)
        for part in torch.broadcast_tensors(weights, choice.values)
    )
    return Choice.of(*(part.unsqueeze(dim) if keepdim else part for part in merged)), None


def _row_of(table: Tensor, choice: Choice) -> Choice | Tensor:
    if table.ndim == 1 and not table.is_floating_point():  # such as the neighbours' labels
        return replace(
            choice,
            values_of=lambda entries: table[choice.values_of(entries).clamp(0, len(table) - 1)],
            chosen=None,
        )
    weights = choice.one_hot(len(table))
    rows: Tensor = torch.tensordot(weights, table.to(weights.dtype), 1)
    return rows


def _places(table: Tensor, index: Any) -> tuple[tuple[Tensor, ...], Tensor]:
    """Expand an index of tensors and one choice by the options, and give their weights."""
    index = index if isinstance(index, tuple | list) else (index,)
    (choice,) = (part for part in index if isinstance(part, Choice))
    places = tuple(
        part.values.clamp(0, size - 1)
        if isinstance(part, Choice)
        else torch.as_tensor(part, device=table.device)[..., None]
        for part, size in zip(index, table.shape, strict=False)
    )
    weights = choice.weights
    return places, weights.view(*weights.shape, *[1] * (table.ndim - len(index)))


def _getitem(operation: Operation, real: Tensor, table: Any, index: Any) -> Any:
    if isinstance(table, Choice):
        return _rearranged(operation, real, table, index)
    index = list(index) if isinstance(index, tuple | list) else [index]
    while index[-1] is Ellipsis or (isinstance(index[-1], slice) and index[-1] == slice(None)):
        index.pop()
    if len(index) == 1:
        return _row_of(table, index[0])
    places, weights = _places(table, index)
    if len(places) == table.ndim and not table.is_floating_point():
        return Choice.of(weights, table[places])
    return (weights * table[places]).sum(len(places) - table.ndim - 1)


def _setitem(
    operation: Operation,
    real: Tensor,
    table: Tensor,
    index: Any,
    value: Any,
    accumulate: bool = False,
) -> Tensor:
    places, weights = _places(table, index)
    table, axis = table.to(weights.dtype), len(places) - table.ndim - 1
    value = value.mean() if isinstance(value, Choice) else value
    old = (weights * table[places]).sum(axis)
    change = 1.0 * value - (torch.zeros_like(old) if accumulate else old)
    return table.index_put(places, weights * change.unsqueeze(axis), accumulate=True)


def _embedding(
    operation: Operation, real: Tensor, choice: Choice, weight: Tensor, *_: Any, **__: Any
) -> Any:
    return _row_of(weight, choice)


def _index_select(
    operation: Operation, real: Tensor, table: Tensor, dim: int, index: Choice
) -> Any:
    rows = _row_of(table.movedim(dim, 0), index)
    return rows if isinstance(rows, Choice) else rows.movedim(0, dim)


def _gather(operation: Operation, real: Tensor, table: Tensor, dim: int, index: Choice) -> Any:
    dim %= table.ndim
    options = table.movedim(dim, -1).unsqueeze(dim)
    weights = index.one_hot(table.shape[dim])
    return (weights * options).sum(-1) if table.is_floating_point() else Choice.of(weights, options)


def _take_along(
    operation: Operation, real: Tensor, table: Tensor, indices: Choice, dim: int
) -> Any:
    return _gather(operation, real, table, dim, indices)


def _scatter_add(
    operation: Operation, real: Tensor, table: Tensor, dim: int, index: Choice, src: Any
) -> Tensor:
    dim %= table.ndim
    added = index.one_hot(table.shape[dim]) * _per_option(src)
    return torch.add(table, added.sum(dim).movedim(-1, dim))


def _scatter(
    operation: Operation,
    real: Tensor,
    table: Tensor,
    dim: int,
    index: Choice,
    src: Any = None,
    value: Any = None,
) -> Tensor:
    src = value if src is None else src
    if index.chosen is not None and not (isinstance(src, Tensor) and index.is_affordable):
        scores, mask = index.chosen()  # as in k-winners-take-all
        table = table.to(mask.dtype)
        return table + mask * ((scores if isinstance(src, Tensor) else float(src)) - table)
    mask = _scatter_add(operation, real, torch.zeros_like(table), dim, index, 1.0)
    return _scatter_add(operation, real, table * (1 - mask), dim, index, src)


_REARRANGING = (
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t T mT transpose permute "
    "movedim expand expand_as repeat repeat_interleave contiguous clone narrow select slice unbind "
    "split chunk flip"
)
_ELEMENTWISE = (
    "eq ne gt ge lt le add radd sub rsub mul rmul div floordiv floor_divide remainder mod clamp"
)
ON_CHOICES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_REARRANGING.split(), _rearranged),
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("cat", "concat", "stack", "hstack", "vstack", "column_stack"), _joined),
    **dict.fromkeys(("getitem", "index"), _getitem),
    **dict.fromkeys(("setitem", "index_put"), _setitem),
    "where": _either,
    "one_hot": _one_hot,
    "bincount": _bincount,
    "mode": _mode,
    "embedding": _embedding,
    "index_select": _index_select,
    "gather": _gather,
    "take_along_dim": _take_along,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
}
"""What each operation means for a choice. Any other operation sees its expected value."""
LOOKUPS = {
    **dict.fromkeys(("one_hot", "bincount", "mode", "embedding"), 0),
    **dict.fromkeys(("getitem", "index", "setitem", "index_put", "take_along_dim"), 1),
    **dict.fromkeys(("index_select", "gather", "scatter", "scatter_add"), 2),
}
"""The operations that read whole numbers as places or as classes, and which argument holds them."""
