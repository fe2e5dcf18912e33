#!/usr/bin/env python
"""The same as `adaprompt export`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['export', *sys.argv[1:]]))
