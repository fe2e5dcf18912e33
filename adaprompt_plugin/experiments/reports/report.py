"""Writing a report: files for each table and figure, and one page that holds them all."""

import base64
import re
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from ...errors import require_choice
from ...files import replacing, require_writable, write_bytes
from . import formats
from .collect import collect
from .exhibits import EXHIBITS
from .figures import STYLE
from .latex import to_latex
from .results import Piece, Section

# What a series adds to the names of its files.
PIECES = r'calibration|cost|domains-\d+|classes|confusions|shares|purity'


def write_report(folder: Path, out: Path | None = None, baseline: str | None = None) -> Path:
    """Returns the path of the page. The `paper` tables test against the method `baseline`."""
    sections = collect(folder)
    if baseline:
        names = (name for s in sections for e in s.entries for name in (e.title, e.method))
        require_choice('baseline', baseline, dict.fromkeys(names))
        for section in sections:
            section.test_against(baseline)
    out = out or folder / 'report'
    require_writable(out / 'index.html')
    with matplotlib.rc_context(STYLE):
        shown = [(section, _write_section(section, out)) for section in sections]
    if out == folder / 'report':
        _remove_stale(out, sections, {block['stem'] for _, blocks in shown for block in blocks})
    template = Path(__file__).with_name('page.html').read_text('utf-8')
    page = jinja2.Template(template, autoescape=True, trim_blocks=True)
    text = page.render(title=folder.resolve().name, sections=shown)
    write_bytes(out / 'index.html', text.encode())
    return out / 'index.html'


def _write_section(section: Section, out: Path) -> list[dict[str, Any]]:
    """Returns what the page needs of each table and figure."""
    blocks = []
    for name in section.show:
        exhibit = EXHIBITS[name]
        groups = section.by_condition if exhibit.per_condition else {'': section.entries}
        for number, entries in enumerate(groups.values(), 1):
            words = [section.name] + [name] * (len(section.show) > 1)
            words += [str(number)] * (len(groups) > 1)
            for piece in exhibit.pieces(entries):
                stem = out / '-'.join(filter(None, [*words, piece.name]))
                if isinstance(piece.content, Figure):
                    content = _write_figure(piece.content, stem)
                else:
                    content = _write_table(piece, section.title, stem)
                blocks.append(
                    dict(content, caption=piece.caption, notes=piece.notes, stem=stem.name)
                )
    return blocks


def _remove_stale(out: Path, sections: list[Section], stems: set[str]) -> None:
    """Remove what an earlier report on these parts wrote, and this one did not."""
    parts, exhibits = '|'.join(re.escape(section.name) for section in sections), '|'.join(EXHIBITS)
    ours = re.compile(rf'({parts})(-({exhibits}))?(-\d+)?(-({PIECES}))?\.(md|tex|csv|png|pdf)')
    for path in out.glob('*'):
        if ours.fullmatch(path.name) and path.stem not in stems:
            path.unlink(missing_ok=True)


def _write_table(piece: Piece, title: str, stem: Path) -> dict[str, Any]:
    table: pd.DataFrame = piece.content
    caption, notes = f'{title}. {piece.caption}', piece.notes
    write_bytes(f'{stem}.md', formats.to_markdown(table, caption, notes).encode())
    write_bytes(f'{stem}.tex', to_latex(table, caption, notes).encode())
    write_bytes(
        f'{stem}.csv', formats.to_csv(table if piece.whole is None else piece.whole).encode()
    )
    return dict(table=table.reset_index(allow_duplicates=True))


def _write_figure(figure: Figure, stem: Path) -> dict[str, Any]:
    for kind in ('png', 'pdf'):
        with replacing(f'{stem}.{kind}') as file:
            figure.savefig(file, format=kind, dpi=150)
    png = base64.b64encode(Path(f'{stem}.png').read_bytes()).decode()
    return dict(png=png, width=round(100 * figure.get_figwidth()))  # So text is of one size.
