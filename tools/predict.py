#!/usr/bin/env python
"""The same as `adaprompt predict`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['predict', *sys.argv[1:]]))
