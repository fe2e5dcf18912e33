"""Compiles a report's tables as a paper would, and says what was printed."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

TROUBLE = re.compile(r'^(?:!|Overfull|Missing character|.*Float too large).*', re.MULTILINE)
ZOOM = 3  # pdftohtml gives whole numbers, so this many to a point.


class Printed(NamedTuple):
    text: str
    pages: int
    points: dict[str, float]  # The least font size in which each word stands.


def require_latex():
    if not all(map(shutil.which, ['pdflatex', 'pdftotext', 'pdftohtml'])):
        reason = 'needs texlive-latex-recommended, lmodern and poppler-utils'
        if os.environ.get('ADAPROMPT_REQUIRE_LATEX'):
            pytest.fail(f'ADAPROMPT_REQUIRE_LATEX is set, and this test {reason}', pytrace=False)
        pytest.skip(reason)


def compiled(*tables, options='', packages='booktabs,graphicx,lmodern'):
    """Fails on an error, and on anything that runs over the page's edge."""
    require_latex()
    assert tables
    body = '\\clearpage\n'.join(Path(table).read_text('utf-8') for table in tables)
    with tempfile.TemporaryDirectory() as folder:

        def call(command):
            done = subprocess.run(command.split(), cwd=folder, capture_output=True, timeout=120)
            return done.stdout.decode(errors='replace')

        Path(folder, 'paper.tex').write_text(
            f'\\documentclass[{options}]{{article}}\\usepackage{{{packages}}}\n'
            f'\\begin{{document}}\\pagestyle{{empty}}\n{body}\\end{{document}}\n',
            'utf-8',
        )
        call('pdflatex -interaction=nonstopmode -halt-on-error -no-shell-escape paper.tex')
        trouble = TROUBLE.findall(Path(folder, 'paper.log').read_text('utf-8', errors='replace'))
        assert not trouble, trouble
        text = call('pdftotext -layout paper.pdf -')
        root = ElementTree.fromstring(call(f'pdftohtml -xml -stdout -zoom {ZOOM} paper.pdf'))
    sizes = {font.get('id'): int(font.get('size')) / ZOOM for font in root.iter('fontspec')}
    words = [
        (sizes[line.get('font')], word)
        for line in root.iter('text')
        for word in ''.join(line.itertext()).split()
    ]
    points = {word: size for size, word in sorted(words, reverse=True)}
    return Printed(text, len(root.findall('page')), points)
