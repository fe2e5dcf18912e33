"""Escaping any text so that pdflatex prints it without packages, in any font encoding.

pylatexenc does not do this: it emits commands that need fontenc, such as those for Cyrillic, and it
leaves `|`, `--` and a leading `[` for LaTeX to misread.
"""

# ruff: noqa: RUF001

import re
import unicodedata

GREEK = 'alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau'
GREEK += ' upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega'
MATHEMATICAL = dict(zip('αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ', GREEK.split(), strict=True)) | {
    **{'±': 'pm', '†': 'dagger', '‡': 'ddagger', '×': 'times', '·': 'cdot', '∞': 'infty'},
    **{'↑': 'uparrow', '↓': 'downarrow', '→': 'rightarrow', '←': 'leftarrow'},
    **{'≤': 'leq', '≥': 'geq', '≈': 'approx', '≠': 'neq'},
}
NAMED = {
    **{'\\': 'textbackslash', '~': 'textasciitilde', '^': 'textasciicircum', '|': 'textbar'},
    **{'<': 'textless', '>': 'textgreater', '`': 'textasciigrave', '…': 'dots', '°': 'textdegree'},
    **{'–': 'textendash', '—': 'textemdash', '‘': 'textquoteleft', '’': 'textquoteright'},
    **{'“': 'textquotedblleft', '”': 'textquotedblright', 'ı': 'i'},
    **dict(zip('ßøØłŁæÆœŒ', ['ss', 'o', 'O', 'l', 'L', 'ae', 'AE', 'oe', 'OE'], strict=True)),
}
SYMBOLS = (
    {character: '\\' + character for character in '&%$#_{}'}
    | {character: f'{{{character}}}' for character in '[]*'}  # After \\ they would be arguments.
    | {character: rf'\{name}{{}}' for character, name in NAMED.items()}
    | {character: rf'$\{name}$' for character, name in MATHEMATICAL.items()}
)
# LaTeX's accent commands, by their Unicode combining characters.
ACCENTS = dict(
    zip(
        '\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327',
        '`\'^~=u."rHvdc',
        strict=True,
    )
)


def printable(text: object) -> str:
    """The text on one line. A character that LaTeX's fonts lack becomes its code point."""
    line = unicodedata.normalize('NFC', ' '.join(str(text).split()))
    return ''.join(c if _command(c) else _substitute(c) for c in line)


def escape(text: object) -> str:
    escaped = ''.join(map(_command, printable(text)))
    return re.sub(r'-(?=-)', '-{}', escaped)  # Two hyphens would become a dash.


def _command(character: str) -> str:
    if character in SYMBOLS or ' ' <= character <= '~':
        return SYMBOLS.get(character, character)
    letter, *marks = list(unicodedata.normalize('NFD', character))
    if not (marks and letter.isascii() and letter.isalpha() and set(marks) <= ACCENTS.keys()):
        return ''
    for mark in sorted(marks, key=unicodedata.combining, reverse=True):  # Those above go first.
        letter = rf'\{ACCENTS[mark]}{{{letter}}}'
    return letter


def _substitute(character: str) -> str:
    plainer = unicodedata.normalize('NFKC', character)  # Such as a ligature's two letters.
    return plainer if all(map(_command, plainer)) else f'[U+{ord(character):04X}]'
