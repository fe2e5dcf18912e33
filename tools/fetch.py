#!/usr/bin/env python
"""The same as `adaprompt fetch`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['fetch', *sys.argv[1:]]))
