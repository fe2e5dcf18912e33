"""Many short texts laid in one row of a causal transformer, sharing their beginnings.

In a causal tower a token's output depends only on the tokens before it. So texts that begin alike
form a tree, each node is computed once, and nothing after an end token is computed at all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FIXED = -1  # The slot of a token that keeps its own embedding.
ROW_TOKENS = 128  # Longer rows repeat the prompt less, and spend more on attention.

Path = tuple[tuple[int, int], ...]  # The (token, slot) pairs from a text's start to one node.


class Packs(NamedTuple):
    tokens: Tensor  # (rows, length), as are the next two
    slots: Tensor
    positions: Tensor
    visible: Tensor  # (rows, length, length): each node sees itself and its ancestors
    ends: Tensor  # (texts,): where each text's end token lies in the flattened rows

    def to(self, device: torch.device) -> 'Packs':
        return Packs(*(tensor.to(device) for tensor in self))


class _Row:
    def __init__(self) -> None:
        self.nodes: dict[Path, int] = {}
        self.ends: list[int] = []

    def missing(self, text: Path) -> list[Path]:
        return [text[:n] for n in range(1, len(text) + 1) if text[:n] not in self.nodes]

    def add(self, text: Path) -> None:
        for path in self.missing(text):
            self.nodes[path] = len(self.nodes)
        self.ends.append(self.nodes[text])


def pack(tokens: Tensor, slots: Tensor, lengths: Tensor, most_tokens: int) -> list[Packs]:
    """The texts, in order, in pieces of at most `most_tokens` tokens (or one text, if longer)."""
    pairs = torch.stack([tokens, slots], dim=-1)
    texts = [tuple(map(tuple, row[:n].tolist())) for row, n in zip(pairs, lengths, strict=True)]
    row_tokens = min(ROW_TOKENS, most_tokens)
    rows = [_Row()]
    for text in texts:
        if rows[-1].nodes and len(rows[-1].nodes) + len(rows[-1].missing(text)) > row_tokens:
            rows.append(_Row())
        rows[-1].add(text)

    per_piece = most_tokens // row_tokens
    return [_stack(rows[start : start + per_piece]) for start in range(0, len(rows), per_piece)]


def _stack(rows: list[_Row]) -> Packs:
    length = max(len(row.nodes) for row in rows)
    table = torch.tensor([0, FIXED, 0]).repeat(len(rows), length, 1)
    visible = torch.eye(length, dtype=torch.bool).repeat(len(rows), 1, 1)
    for r, row in enumerate(rows):
        table[r, : len(row.nodes)] = torch.tensor([(*p[-1], len(p) - 1) for p in row.nodes])
        sees = visible[r].numpy()
        for path, node in row.nodes.items():
            if len(path) > 1:
                sees[node] |= sees[row.nodes[path[:-1]]]
    ends = [r * length + end for r, row in enumerate(rows) for end in row.ends]
    tokens, slots, positions = table.unbind(dim=-1)
    return Packs(tokens, slots, positions, visible, torch.tensor(ends))
