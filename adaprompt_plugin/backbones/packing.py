"""Many short texts as one tree of tokens, for a causal transformer.

There a token's output depends only on the tokens before it. So texts that begin alike share their
beginning, each node is computed once, and nothing after an end token is computed at all.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FIXED = -1  # The slot of a token that keeps its own embedding.
ROW_TOKENS = 48  # Longer rows repeat the prompt less, and spend more on attention.

Text = list[list[int]]  # The token and the slot at each position.


class Tree(NamedTuple):
    """Attention runs on rows, each of which holds some whole texts. All else runs on the nodes."""

    tokens: Tensor  # (nodes,), as are the next three
    slots: Tensor
    positions: Tensor
    places: Tensor  # Where each node first lies in the flattened rows.
    rows: Tensor  # (rows, length): nodes
    visible: Tensor  # (rows, length, length): each node sees itself and its ancestors
    ends: Tensor  # (texts,): the node of each text's end token

    def to(self, device: torch.device) -> 'Tree':
        return Tree(*(tensor.to(device) for tensor in self))

    def in_rows(self, values: Tensor) -> Tensor:
        return take(values, self.rows)

    def at_nodes(self, rows: Tensor) -> Tensor:
        return take(rows.flatten(0, 1), self.places)


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, but its gradient is summed in a fixed order."""
    return F.embedding(index, values)


class _Sapling:
    def __init__(self) -> None:
        self.nodes: dict[tuple[int, ...], int] = {}  # By parent, token, slot and position.
        self.paths: list[list[int]] = []

    def add(self, text: Text) -> None:
        path = [-1]
        for position, (token, slot) in enumerate(text):
            path.append(self.nodes.setdefault((path[-1], token, slot, position), len(self.nodes)))
        self.paths.append(path[1:])

    def grown(self) -> Tree:
        most = max(ROW_TOKENS, *map(len, self.paths))
        rows: list[dict[int, int]] = [{}]  # Each node's column.
        for path in self.paths:
            if len(rows[-1].keys() | path) > most:
                rows.append({})
            for node in path:
                rows[-1].setdefault(node, len(rows[-1]))

        length, keys = max(map(len, rows)), list(self.nodes)
        places: dict[int, int] = {}
        visible = torch.eye(length, dtype=torch.bool).repeat(len(rows), 1, 1)
        for number, (row, sees) in enumerate(zip(rows, visible.numpy(), strict=True)):
            for node, column in row.items():
                places.setdefault(node, number * length + column)
                sees[column] |= sees[row.get(keys[node][0], column)]
        _, tokens, slots, positions = torch.tensor(keys).T
        padded = [[*row, *[0] * (length - len(row))] for row in rows]
        where = torch.tensor([*places.values()]), torch.tensor(padded)
        ends = torch.tensor([path[-1] for path in self.paths])
        return Tree(tokens, slots, positions, *where, visible, ends)


def pack(tokens: Tensor, slots: Tensor, lengths: Tensor, most: int) -> tuple[list[Tree], Tensor]:
    """Trees of up to `most` nodes (or of one text), and each text's place among their ends."""
    pairs = torch.stack([tokens, slots], dim=-1)
    texts = [row[:length].tolist() for row, length in zip(pairs, lengths, strict=True)]
    order = sorted(range(len(texts)), key=texts.__getitem__)  # Those that begin alike meet.
    saplings = [_Sapling()]
    for number in order:
        if saplings[-1].nodes and len(saplings[-1].nodes) + len(texts[number]) > most:
            saplings.append(_Sapling())
        saplings[-1].add(texts[number])
    # The last trees' activations are held, and full ones use the room for them best.
    places = torch.tensor(order).roll(len(saplings[-1].paths)).argsort()
    return [sapling.grown() for sapling in [saplings[-1], *saplings[:-1]]], places
