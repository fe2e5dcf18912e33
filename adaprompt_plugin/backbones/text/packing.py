"""Many short texts as one tree of tokens, for a causal transformer.

In a causal transformer, a token's output depends only on the tokens before it. So a common prefix
is computed once, and nothing after an end token is computed at all.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FIXED = -1  # The slot of a token that keeps its own embedding.
ROW_TOKENS = 48  # Longer rows repeat the prompt less, and spend more on attention.
REPEATS = 1.25  # The typical number of tokens in the rows for each node of the tree.

Text = list[list[int]]  # The token and the slot at each position.


class Tree(NamedTuple):
    """Attention runs on rows, each of which holds some whole texts. All else runs on the nodes."""

    tokens: Tensor  # (nodes,), as are the next three
    slots: Tensor
    positions: Tensor
    offsets: Tensor  # Where each node first lies in the flattened rows.
    rows: Tensor  # (rows, length): nodes
    ends: Tensor  # (texts,): the node of each text's end token
    visible: Tensor  # (rows, length, length): each node sees itself and its ancestors

    @property
    def weight(self) -> int:
        """The memory of the activations, in tokens. It counts the prompt that each row repeats."""
        return max(len(self.tokens), int(self.rows.numel() / REPEATS))

    def to(self, device: torch.device) -> 'Tree':
        return Tree(*(tensor.to(device) for tensor in self))

    def in_rows(self, values: Tensor) -> Tensor:
        return take(values, self.rows)

    def at_nodes(self, rows: Tensor) -> Tensor:
        return take(rows.flatten(0, 1), self.offsets)


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, but its gradient is summed in a fixed order."""
    return F.embedding(index, values)


class _TreeBuilder:
    """A tree that texts are still being added to."""

    def __init__(self, row_length: int) -> None:
        self.row_length = row_length
        self.nodes: dict[tuple[int, ...], int] = {}  # By parent, token, slot and position.
        self.rows: list[dict[int, int]] = [{}]  # Each node's column.
        self.ends: list[int] = []

    def has_room(self, text: Text, most: int) -> bool:
        in_rows = (len(self.rows) + 1) * self.row_length
        return not self.ends or max(len(self.nodes) + len(text), in_rows / REPEATS) <= most

    def add(self, text: Text) -> None:
        path, node = [], -1
        for position, (token, slot) in enumerate(text):
            node = self.nodes.setdefault((node, token, slot, position), len(self.nodes))
            path.append(node)
        if len(self.rows[-1].keys() | path) > self.row_length:
            self.rows.append({})
        for node in path:
            self.rows[-1].setdefault(node, len(self.rows[-1]))
        self.ends.append(node)

    def build(self) -> Tree:
        parents, *columns = zip(*self.nodes, strict=True)
        length = max(map(len, self.rows))
        visible = torch.eye(length, dtype=torch.bool).repeat(len(self.rows), 1, 1)
        offsets: dict[int, int] = {}
        for number, (row, sees) in enumerate(zip(self.rows, visible.numpy(), strict=True)):
            for node, column in row.items():
                offsets.setdefault(node, number * length + column)
                sees[column] |= sees[row.get(parents[node], column)]
        rows = [[*row, *[0] * (length - len(row))] for row in self.rows]
        indices = map(torch.tensor, (*columns, [*offsets.values()], rows, self.ends))
        return Tree._make([*indices, visible])


def pack(tokens: Tensor, slots: Tensor, lengths: Tensor, most: int) -> tuple[list[Tree], Tensor]:
    """Pack texts into trees of `weight` up to `most`. Also return the order that unsorts them."""
    pairs = torch.stack([tokens, slots], dim=-1)
    texts = [row[:length].tolist() for row, length in zip(pairs, lengths, strict=True)]
    row_length = max(ROW_TOKENS, 2 * int(lengths.max()))
    numbers = sorted(range(len(texts)), key=texts.__getitem__)  # This groups common prefixes.
    builders = [_TreeBuilder(row_length)]
    for number in numbers:
        if not builders[-1].has_room(texts[number], most):
            builders.append(_TreeBuilder(row_length))
        builders[-1].add(texts[number])
    # The partly filled tree goes first, because only the last trees keep their activations.
    *full, unfilled = builders
    order = torch.tensor(numbers).roll(len(unfilled.ends)).argsort()
    return [builder.build() for builder in (unfilled, *full)], order
