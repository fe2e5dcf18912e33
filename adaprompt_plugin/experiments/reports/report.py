"""Writing a report: files for each table and figure, and one page that holds them all."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from ...utils.errors import require_choice
from ...utils.files import require_writable
from . import formats
from .collect import collect
from .exhibits import EXHIBITS
from .figures import STYLE
from .latex import to_latex
from .output import PAGE, publish
from .results import Piece, Section

Files = dict[str, bytes]  # By name.


def write_report(folder: Path, out: Path | None = None, baseline: str | None = None) -> Path:
    """Returns the path of the page. The `paper` tables test against the method `baseline`."""
    sections = collect(folder)
    if baseline:
        names = (name for s in sections for e in s.entries for name in (e.title, e.method))
        require_choice('baseline', baseline, dict.fromkeys(names))
        for section in sections:
            section.test_against(baseline)
    out = out or folder / 'report'
    require_writable(out / PAGE)
    files: Files = {}
    with matplotlib.rc_context(STYLE):
        shown = [(section, _add_section(section, files)) for section in sections]
    template = Path(__file__).with_name('page.html').read_text('utf-8')
    page = jinja2.Template(template, autoescape=True, trim_blocks=True)
    files[PAGE] = page.render(title=folder.resolve().name, sections=shown).encode()
    publish(files, out, [section.name for section in sections], out == folder / 'report')
    return out / PAGE


def _add_section(section: Section, files: Files) -> list[dict[str, Any]]:
    """Returns what the page needs of each table and figure."""
    blocks = []
    # An untitled part uses its file name as its title, which would mean nothing to a reader.
    title = '' if section.title.replace(': ', '-') == section.name else section.title
    for name in section.show:
        exhibit = EXHIBITS[name]
        groups = section.by_condition if exhibit.per_condition else {'': section.entries}
        for number, entries in enumerate(groups.values(), 1):
            words = [section.name] + [name] * (len(section.show) > 1)
            words += [str(number)] * (len(groups) > 1)
            for piece in exhibit.pieces(entries):
                stem = '-'.join(filter(None, [*words, piece.name]))
                if isinstance(piece.content, Figure):
                    content = _add_figure(piece.content, stem, files)
                else:
                    content = _add_table(piece, title, stem, files)
                blocks.append(dict(content, caption=piece.caption, notes=piece.notes, stem=stem))
    return blocks


def _add_table(piece: Piece, title: str, stem: str, files: Files) -> dict[str, Any]:
    table: pd.DataFrame = piece.content
    caption, notes = '. '.join(filter(None, [title, piece.caption])), piece.notes
    files[f'{stem}.md'] = formats.to_markdown(table, caption, notes).encode()
    files[f'{stem}.tex'] = to_latex(table, caption, notes).encode()
    files[f'{stem}.csv'] = formats.to_csv(table if piece.whole is None else piece.whole).encode()
    return dict(table=table.reset_index(allow_duplicates=True))


def _add_figure(figure: Figure, stem: str, files: Files) -> dict[str, Any]:
    # Without a date, the same results give the same file.
    for kind, metadata in dict(png=None, pdf=dict(CreationDate=None)).items():
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
        files[f'{stem}.{kind}'] = buffer.getvalue()
    png = base64.b64encode(files[f'{stem}.png']).decode()
    return dict(png=png, width=round(100 * figure.get_figwidth()))  # Fonts then match in size.
