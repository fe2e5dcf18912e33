"""Messages, through whichever mmengine logger is current."""

import logging

from mmengine.logging import print_log


def info(message: str) -> None:
    print_log(message, logger='current')


def warn(message: str) -> None:
    print_log(message, logger='current', level=logging.WARNING)
