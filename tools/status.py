#!/usr/bin/env python
"""The same as `adaprompt status`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['status', *sys.argv[1:]]))
