"""Which picture a row of labels means.

A fingerprint settles it. A row without one means the picture that its path led to when a run first
read this version of the table.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from more_itertools import map_reduce

from ...images.catalog import Catalog
from ...images.opening import exists
from ...images.sources import clip_of
from ...utils.errors import UserError
from ...utils.files import PathLike, file_digest
from ...utils.image_names import absolute, is_url, is_video, real, split_frame
from .label_rows import LabelRow


class Match(NamedTuple):
    row: LabelRow
    fingerprint: str = ''  # Of the labelled picture, if that is known.
    images: Sequence[int] = ()  # The inputs that the row labels.
    outside: str | None = None  # The labelled file, if it exists and is none of the inputs.
    namesakes: Sequence[int] = ()  # The inputs that have the row's path, but another picture.

    @property
    def found(self) -> bool:
        return bool(self.images or self.outside)


class Matcher:
    """Ties the rows of `table` to the images at `paths`."""

    def __init__(self, table: PathLike, paths: Sequence[str], catalog: Catalog) -> None:
        self.table, self.paths, self.catalog = table, paths, catalog
        self.saved_at = os.stat(table).st_mtime_ns
        self._version = f'table {file_digest(table)} {self.saved_at}'
        # A relative path starts from the current folder or from the table's.
        self.starts = ['', os.path.dirname(table)]
        images = range(len(paths))
        self._by_content = map_reduce(images, lambda image: catalog.fingerprint(paths[image]))
        self._real_folder = cache(real)
        self._by_place = map_reduce(images, lambda image: self._place(paths[image]))
        self._input_folders = set(map(os.path.dirname, self._by_place))
        self._by_ending = _ending_finder(paths)
        frames = map_reduce(filter(clip_of, paths), lambda path: clip_of(path) or '')
        self._frames, self._clip_by_ending = list(frames.values()), _ending_finder(list(frames))
        self._clips = {self._place(clip): number for number, clip in enumerate(frames)}

    def match(self, rows: Sequence[LabelRow]) -> list[Match]:
        """Match every row. A table that fits the images badly, or in two ways, is refused."""
        rows = [own for row in rows for own in self._for_frames(row)]
        by_path = [row for row in rows if not row.fingerprint]
        self.starts = self._starts_that_fit(by_path)
        whole = {_folder(row.path) for row in by_path if any(map(self._existed, self._places(row)))}
        matches = [
            self._locate(row, row.fingerprint, self._places(row))
            if row.fingerprint
            else self._by_path(row, _folder(row.path) in whole)
            for row in rows
        ]
        self.catalog.save()
        self._refuse_bad_fit(matches)
        return matches

    def _for_frames(self, row: LabelRow) -> list[LabelRow]:
        """A row that names a video labels each of its frames."""
        if row.fingerprint or not self._clips or not is_video(row.path):
            return [row]
        places = self._places(row)
        clips = {self._clips[place] for place in map(self._place, places) if place in self._clips}
        if not clips and not any(map(self._exists, places)):
            clips = set(self._clip_by_ending(row.path))
        if len(clips) > 1:
            options = ' or '.join(str(clip_of(self._frames[clip][0])) for clip in sorted(clips)[:2])
            raise UserError(f'{row.place}: {row.path} could be {options}. Write more of its path.')
        frames = self._frames[clips.pop()] if clips else []
        return [row._replace(path=absolute(frame)) for frame in frames] or [row]

    def _starts_that_fit(self, rows: Sequence[LabelRow]) -> list[str]:
        """The folders that the paths may start from. All paths of a table share one."""
        only: dict[str, LabelRow] = {}
        for row in rows:
            here, beside = self._places(row)
            if self._existed(here) and self._existed(beside):
                if len({self._then(place) for place in (here, beside)}) > 1:
                    raise UserError(
                        f'{row.place}: {row.path} could be {os.path.abspath(here)} or '
                        f'{os.path.abspath(beside)}. Write whole paths, or run the command in '
                        'the folder that they start from.'
                    )
            elif self._existed(here) or self._existed(beside):
                only.setdefault(self.starts[self._existed(beside)], row)
        if len(only) > 1:
            here, beside = (only[start].path for start in self.starts)
            raise UserError(
                f'In {self.table}, {here} starts from the current folder and {beside} from the '
                "table's. Start all its paths from one folder."
            )
        return list(only) or self.starts

    def _by_path(self, row: LabelRow, others_are_whole: bool) -> Match:
        places = self._places(row)
        if not any(map(self._existed, places)):
            places = [self.paths[image] for image in self._alike(row, places, others_are_whole)]
        for place in sorted(places, key=self._exists, reverse=True):
            if fingerprint := self._then(place):
                is_certain = self.catalog.noted(place, self._version)
                if not is_certain and self._now(place) not in ('', fingerprint):
                    raise UserError(
                        f'{row.place}: {place} seems to have been replaced since the table was '
                        "saved. Remove the row, or if it is for today's file, save the table again."
                    )
                self.catalog.note(place, self._version, fingerprint)
                return self._locate(row, fingerprint, [place])
            if self._exists(place):  # The file is unreadable, which the run will report.
                images = self._by_place.get(self._place(place), [])
                return Match(row, images=images, outside=None if images else place)
        return Match(row)

    def _alike(self, row: LabelRow, places: list[str], others_are_whole: bool) -> list[int]:
        """The image whose path ends in the row's, in any letter case, and with any extension."""
        images = self._by_ending(row.path)
        folders = {self._real_folder(os.path.dirname(place)) for place in places}
        inside = [i for i in images if self._real_folder(os.path.dirname(self.paths[i])) in folders]
        # If the folder that the row names is there, a file of this name in another is a namesake.
        named = _folder(row.path) and any(map(self._is_folder, folders))
        has_extension = any(_name(self.paths[image]) == _name(row.path) for image in images)
        if named or (others_are_whole and has_extension):
            images = inside
        if len(images) > 1:
            options = ' or '.join(self.paths[image] for image in images[:2])
            raise UserError(f'{row.place}: {row.path} could be {options}. Write more of its path.')
        return images

    def _locate(self, row: LabelRow, fingerprint: str, hints: list[str]) -> Match:
        """The hinted file if it still has this content, and else every input that has."""
        copies = self._by_content.get(fingerprint, [])
        hinted = {image for hint in hints for image in self._by_place.get(self._place(hint), ())}
        if own := sorted(hinted.intersection(copies)):
            return Match(row, fingerprint, own)
        if copies and row.fingerprint:
            return Match(row, fingerprint, copies, namesakes=sorted(hinted))
        there = (hint for hint in hints if self._now(hint) == fingerprint)
        return Match(row, fingerprint, copies, next(there, None), sorted(hinted))

    def _refuse_bad_fit(self, matches: list[Match]) -> None:
        lost = [match for match in matches if not match.found]
        if len(lost) == len(matches):
            raise labels_nothing(self.table, lost, self.paths)
        labelled = {image for match in matches for image in match.images}
        bare = set(range(len(self.paths))) - labelled
        # A picture that we know, and that is gone, leaves no doubt about the other rows.
        doubtful = [match.row for match in lost if not match.fingerprint]
        names = {_name(self.paths[image]): self.paths[image] for image in bare}
        for row in (row for row in doubtful if _name(row.path) in names):
            if not any(self._is_folder(os.path.dirname(p) or '.') for p in self._places(row)):
                continue  # The table covers a folder that this machine lacks.
            raise UserError(
                f'{row.place}: there is no {row.path}, and {names[_name(row.path)]} may be that '
                'picture or another. Correct the path, or remove the row.'
            )
        if min(len(doubtful), len(bare)) > len(matches) - len(lost):
            raise UserError(
                f'{len(doubtful):,} of the {len(matches):,} rows of {self.table} name no image, '
                f'such as {doubtful[0].path}. Correct their paths, or remove them.'
            )

    def _places(self, row: LabelRow) -> list[str]:
        if is_url(row.path):
            return [row.path for _ in self.starts]
        places = (os.path.join(start, row.path) for start in self.starts)
        return [p if os.path.lexists(p) or self._exists(p) else _portable(p) for p in places]

    def _exists(self, path: str) -> bool:
        return self._place(path) in self._by_place or (not is_url(path) and exists(path))

    def _is_folder(self, path: str) -> bool:
        return os.path.isdir(path) or self._real_folder(path) in self._input_folders

    def _is_foreign(self, path: str) -> bool:
        """A table never makes us request a URL that is not among the inputs."""
        return is_url(path) and path not in self._by_place

    def _now(self, path: str) -> str:
        return '' if self._is_foreign(path) else self.catalog.fingerprint(path)

    def _existed(self, path: str) -> bool:
        return self._exists(path) or bool(self._then(path))

    def _then(self, path: str) -> str:
        """The fingerprint that the table's author saw at this path, as far as we know."""
        noted = self.catalog.noted(path, self._version)
        if noted or self._is_foreign(path):
            return noted[0] if noted else ''
        return self.catalog.as_of(path, self.saved_at)

    def _place(self, path: str) -> str:
        if is_url(path):
            return path
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)


def labels_nothing(table: PathLike, lost: Sequence[Match], paths: Sequence[str]) -> UserError:
    problem = f'{table} labels none of the images'
    if not lost:
        return UserError(f'{problem}. Fill in its column of labels.')
    row = lost[0].row
    if lost[0].fingerprint and not lost[0].outside:
        cause = f'the picture that was {row.path} is gone or has changed'
        advice = 'empty the column sha256' if row.fingerprint else 'save the table again'
        return UserError(f"{problem}: {cause}. If its labels hold for today's files, {advice}.")
    return UserError(f'{problem}: it has {row.path}, they are like {paths[0]}.')


def _ending_finder(paths: Sequence[str]) -> Callable[[str], list[int]]:
    @cache
    def by_ending(parts: int) -> dict[str, list[int]]:
        images = defaultdict(list)
        for image, path in enumerate(paths):
            ending = '/'.join(_portable(absolute(path)).casefold().split('/')[-parts:])
            for spelling in {ending, ending if split_frame(path) else os.path.splitext(ending)[0]}:
                images[spelling].append(image)
        return images

    def find(path: str) -> list[int]:
        path = _portable(os.path.abspath(path) if path.startswith('..') else path)
        return by_ending(path.count('/') + 1).get(path.casefold(), [])

    return find


def _folder(path: str) -> str:
    return os.path.dirname(_portable(path))


def _name(path: str) -> str:
    return Path(_portable(path)).name.casefold()


def _portable(path: str) -> str:
    """One spelling for Windows' backslashes, macOS's decomposed accents and bytes of no text."""
    path = path.encode('utf-8', 'backslashreplace').decode()
    return str(PurePosixPath(unicodedata.normalize('NFC', path).replace('\\', '/')))
