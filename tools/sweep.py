#!/usr/bin/env python
"""The same as `adaprompt sweep`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['sweep', *sys.argv[1:]]))
