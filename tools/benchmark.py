#!/usr/bin/env python
"""The same as `adaprompt benchmark`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['benchmark', *sys.argv[1:]]))
