"""The classes of a review, to which an answer can add one."""

import unicodedata
from collections.abc import Sequence

from ...utils.errors import UserError
from ...utils.text_files import visible
from ..inputs.true_labels import class_finder


class ClassNames:
    """A list of names in which variants, such as 'Sea lion' and 'sea_lion', are one class."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._known = list(names), set(names)

    def kept(self, name: str) -> str:
        """The spelling that the list has for `name`. A name that it lacks is added."""
        if name in self._known:
            return name
        if (number := class_finder(self.names)(name)) is not None:
            return self.names[number]
        self.names.append(name)
        self._known.add(name)
        return name

    def typed(self, name: object) -> str:
        """As `kept`, for what a user has given."""
        if not isinstance(name, str) or not visible(name).strip().strip(' _'):
            raise UserError(
                f'{name!r:.80} is no class name. Give a name, None or Review.CANNOT_TELL.'
            )
        if name in self._known:
            return str(name)
        tidy = ' '.join(visible(name).split())
        if any(unicodedata.category(letter) in ('Cc', 'Cs') for letter in tidy):
            raise UserError(f'{name!r:.80} has characters that cannot be shown. Remove them.')
        return self.kept(tidy)
