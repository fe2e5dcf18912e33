"""What the commands print: results on standard output, and progress on standard error."""

import sys


def show(text: str) -> None:
    """The terminal's encoding may lack a letter of a name, or a file's name may not be text."""
    encoding = sys.stdout.encoding or 'utf-8'
    print(text.encode(encoding, 'backslashreplace').decode(encoding), flush=True)


def tell(message: str) -> None:
    print(message, file=sys.stderr)
