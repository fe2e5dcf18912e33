#!/usr/bin/env python
"""The same as `adaprompt report`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['report', *sys.argv[1:]]))
