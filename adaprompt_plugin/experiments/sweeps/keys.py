"""Finds the key of a unit, which is the name of its folder, from its settings."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...config.defaults import Settings
from ...config.description import with_defaults
from ...upgrades.old_files import FormerUnits, former_form, former_methods
from ...utils.errors import UserError
from ...utils.files import digest
from ..sweep_folder import UNITS_FOLDER, Index, read_index, units_in, update_index


class UnitKeys:
    """A new unit's key is a hash of its settings. A known unit keeps the key that it has.

    The index stores the settings of every key. We compare them with the present defaults filled
    in, so a unit is still found after its method has gained an option.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._index = folder, read_index(folder)
        self.inherited: set[str] = set()  # The units that were taken over from an older release.
        self.with_changed_code: set[str] = set()  # New units that differ from old ones by code.
        self.in_former_form: set[str] = set()  # The types that keep an earlier release's default.
        self._added: Index = {}
        self._former_methods = former_methods(folder / UNITS_FOLDER, self._index)

    def form_so_far(self, model: Settings, kind: str) -> Settings:
        """The options that keep a method in the form in which this sweep began."""
        if options := former_form(model, kind, self._former_methods):
            self.in_former_form.add(kind)
        return options

    def of(self, settings: Settings, classes: Sequence[str]) -> str:
        if (identity := _identity(settings)) not in self._keys:
            if former := self._former_units.find(settings, classes):
                self.inherited.add(former)
            elif settings['code'] and _identity(settings, code=None) in self._ignoring_code:
                self.with_changed_code.add(identity)
            key = self._keys[identity] = former or identity
            self._index[key] = self._added[key] = settings
        return self._keys[identity]

    def save(self) -> None:
        """Add the new keys to the index in one atomic write. No unit's folder is touched."""
        update_index(self.folder, self._added)

    # These wait for the first unit, by when the configs have registered the user's components.

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {_identity(settings): key for key, settings in self._index.items()}

    @cached_property
    def _ignoring_code(self) -> set[str]:
        stored = (settings for key, settings in self._index.items() if key not in self._added)
        return {_identity(settings, code=None) for settings in stored if settings['code']}

    @cached_property
    def _former_units(self) -> FormerUnits:
        listed = set()
        with suppress(UserError):  # A new sweep has no `sweep.json` yet.
            listed = {unit.folder.name for unit in units_in(self.folder)}
        return FormerUnits(self.folder / UNITS_FOLDER, self._index, listed, with_defaults)


def _identity(settings: Settings, **changes: None) -> str:
    return digest(with_defaults(settings | changes))
