#!/usr/bin/env python
"""The same as `adaprompt test`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
