#!/usr/bin/env python
"""The same as `adaprompt store`."""

import sys

from adaprompt_cli import main

if __name__ == '__main__':
    sys.exit(main(['store', *sys.argv[1:]]))
