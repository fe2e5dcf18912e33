"""Writing a report: files for each table and figure, and one page that holds them all."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from ..files import require_writable, write_bytes
from . import formats
from .cells import Section
from .collect import collect
from .figures import STYLE, Picture
from .tables import Table
from .views import VIEWS


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Returns the path of the page."""
    sections = collect(folder)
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
    blocks = []
    for view in section.views:
        items = list(VIEWS[view](section))
        for number, item in enumerate(items, 1):
            words = [section.name] + [view] * (len(section.views) > 1)
            stem = out / '-'.join(words + [str(number)] * (len(items) > 1))
            caption = ': '.join(filter(None, [item.subject, item.condition]))
            if isinstance(item, Table):
                content = _write_table(item, f'{section.title}. {caption}', stem)
            else:
                content = _write_picture(item, stem)
            blocks.append(dict(content, caption=caption, notes=item.notes, stem=stem.name))
    return blocks


def _remove_stale(out: Path, sections: list[Section], stems: set[str]) -> None:
    """Files of an earlier report on these parts, which had other views or conditions."""
    names, views = '|'.join(re.escape(section.name) for section in sections), '|'.join(VIEWS)
    ours = re.compile(rf'({names})(-({views}))?(-\d+)?\.(md|tex|csv|png|pdf)')
    for path in out.glob('*'):
        if ours.fullmatch(path.name) and path.stem not in stems:
            path.unlink(missing_ok=True)


def _write_table(table: Table, caption: str, stem: Path) -> dict[str, Any]:
    write_bytes(f'{stem}.md', formats.to_markdown(table, caption).encode())
    write_bytes(f'{stem}.tex', formats.to_latex(table, caption).encode())
    write_bytes(f'{stem}.csv', formats.to_csv(table).encode())
    return dict(grid=formats.grid(table))


def _write_picture(picture: Picture, stem: Path) -> dict[str, Any]:
    files = dict(png=io.BytesIO(), pdf=io.BytesIO())
    for kind, file in files.items():
        picture.figure.savefig(file, format=kind, dpi=150)
        write_bytes(f'{stem}.{kind}', file.getvalue())
    return dict(png=base64.b64encode(files['png'].getvalue()).decode())
