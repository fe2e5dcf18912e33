"""The learnt context of a CoOp checkpoint (Zhou et al., IJCV 2022)."""

import re
from pathlib import Path

import torch
from torch import Tensor

from ...backbones.text.packing import FIXED
from ...backbones.text.tower import TextTower
from ...classes.phrases import Classes, wordings
from ...utils.errors import UserError, abridge, require_choice
from ...utils.files import PathLike
from ..distinct_texts import check_distinct, require_fit
from .base import PromptFile, Texts
from .inert import InertCheckpoint

WRAPPERS = re.compile(r'^(module\.|prompt_learner\.)+')
TOLERANCE = 0.02  # The relative distance allowed between an embedding and its float16 copy.
COMPARED = 16  # This many dimensions of each token are enough to recognise a class name.


class CoOpContext(PromptFile):
    """Learnt vectors that replace a template's words. They are shared or class-specific.

    Args:
        position: Where the class name goes: 'end', 'middle' or 'front'. The file does not say.
    """

    def __init__(self, coop: PathLike, position: str = 'end') -> None:
        require_choice('position', position, ['end', 'middle', 'front'])
        super().__init__('coop', coop, position=position)
        self.vectors, self.start_token, self.name_tokens = _read(self.path)
        self.length = self.vectors.shape[-2]
        self.before = dict(end=self.length, middle=self.length // 2, front=0)[position]
        words = ['X'] * self.before + ['{}'] + ['X'] * (self.length - self.before)
        self.templates = [' '.join(words) + '.']

    def context(self, tower: TextTower) -> Tensor:
        tower.require_tunable()
        own = _embed(tower, [''])[0, 0]
        # Most of CLIP's text towers are equally wide, so only the start token tells them apart.
        saved = own if self.start_token is None else self.start_token
        if self.vectors.shape[-1] != len(own) or (saved - own).norm() > TOLERANCE * own.norm():
            raise UserError(f'{self.path} was trained with another backbone. Use that one.')
        return self.vectors.flatten(0, -2).to(tower.locate('')[1], copy=True)

    def texts(self, tower: TextTower, classes: Classes) -> Texts:
        by_class = wordings(classes)
        words = [word.replace('_', ' ') for own in by_class for word in own]
        texts = [self.templates[0].replace('{}', word) for word in words]
        require_fit(tower, self.templates, words)
        if self.vectors.ndim == 2:  # Class-specific contexts would tell equal names apart.
            check_distinct(tower, list(classes), by_class)
        tokens, counts = tower.tokenize(texts), list(map(len, by_class))
        rows = self._rows(tower, list(classes)).repeat_interleave(torch.tensor(counts))
        slots = torch.full_like(tokens, FIXED)
        for own, word, row in zip(slots, words, rows, strict=True):
            span, _ = tower.locate('X ' * self.before + word)
            positions = torch.arange(self.length) + span.start
            positions[self.before :] += span.stop - span.start - self.before  # Past the name.
            own[positions] = row * self.length + torch.arange(self.length)
        return Texts(tokens, slots, counts)

    def _rows(self, tower: TextTower, names: list[str]) -> Tensor:
        """The index of each class's context. We match by name if the file includes the names."""
        if self.vectors.ndim == 2:
            return torch.zeros(len(names), dtype=torch.long)
        if self.name_tokens is None:
            if len(names) != len(self.vectors):
                raise UserError(
                    f'{self.path} has contexts for {len(self.vectors)} classes, and there are '
                    f'{len(names)}. Give its own classes, in their order.'
                )
            return torch.arange(len(names))
        ours = _embed(tower, [f'{name.replace("_", " ")}.' for name in names])
        ours = ours[:, 1 : 1 + self.name_tokens.shape[1], :COMPARED]
        distances = torch.cdist(ours.flatten(1), self.name_tokens.flatten(1), p=1)
        alike = distances <= TOLERANCE * ours[:, :3].abs().sum(dim=(1, 2))[:, None]
        if lost := [repr(name) for name, row in zip(names, alike, strict=True) if not row.any()]:
            raise UserError(
                f'{self.path} has a context for each of its classes, and none for '
                f'{abridge(lost, 3)}. Name the classes as it was trained.'
            )
        # Two ImageNet classes may share a name. Each then keeps the context at its own index.
        return (alike * (1 + torch.eye(*alike.shape))).argmax(dim=1)


@torch.no_grad()
def _embed(tower: TextTower, texts: list[str]) -> Tensor:
    assert tower.embedding
    return tower.embedding(tower.tokenize(texts).to(tower.locate('')[1].device)).float().cpu()


def _read(path: Path) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The context, and if the file has them, the embeddings before it and those after it."""
    try:
        file = InertCheckpoint(path)
        stored = file.contents.get('state_dict', file.contents)
        parts = {WRAPPERS.sub('', key): record for key, record in stored.items()}
        vectors = file.tensor(parts.pop('ctx')).float()
        start, names = parts.pop('token_prefix', None), parts.pop('token_suffix', None)
        if start is not None:
            start = file.tensor(start).reshape(-1, vectors.shape[-1])[0].float()
        if vectors.ndim == 3 and names is not None:
            names = file.tensor(names)[..., :COMPARED].float()
    except Exception as error:  # Different damage raises different errors.
        raise UserError(
            f'{path} is not a CoOp checkpoint with a `ctx`, or is damaged. Give a '
            'prompt_learner/model.pth.tar-NN, or a .json of descriptions.'
        ) from error
    if parts:  # CoCoOp and MaPLe have a `ctx` too, which was never meant to work alone.
        raise UserError(f'{path} also holds {abridge(parts, 2)}. Give a checkpoint of plain CoOp.')
    if vectors.ndim not in (2, 3) or not vectors.isfinite().all():
        raise UserError(f'The `ctx` of {path} is not a context of finite vectors. Use another.')
    return vectors, start, names if vectors.ndim == 3 else None
