"""Downloading one large file over HTTP, resuming after a stall or an earlier run."""

import time
from http import HTTPStatus
from pathlib import Path

import requests
from tqdm import tqdm
from urllib3.exceptions import NewConnectionError

from ..utils.log import info
from ..version import __version__

# Zenodo limits the clients that give only their library's name.
USER_AGENT = f'AdaPrompt/{__version__} (data set download)'
TIMEOUT_SECONDS = 30
PAUSES = (1, 2, 4, 8, 16)  # Seconds to wait after consecutive attempts without progress.
LONGEST_PAUSE = 300  # We wait no longer than this, even if the server asks us to.
CHUNK_BYTES = 2**14  # A broken connection loses the chunk that it was in.
TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def transfer(url: str, part: Path) -> None:
    """Complete `part`. If that fails with an OSError, the file keeps what has arrived."""
    pauses, most, reached = iter(PAUSES), size_of(part), False
    while True:
        try:
            return _append_rest(url, part)
        except requests.RequestException as error:
            if size_of(part) > most:
                pauses, most = iter(PAUSES), size_of(part)
            # Without a network, we fail at once and do not retry.
            reached = reached or not _is_unreachable(error)
            if not reached or not _is_transient(error) or (pause := next(pauses, None)) is None:
                raise
            pause = max(pause, _asked_pause(error))
            info(f'The download was interrupted ({cause_of(error)}). Retrying in {pause} s.')
            time.sleep(pause)


def size_of(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def cause_of(error: OSError) -> str:
    if (response := getattr(error, 'response', None)) is not None:
        return f'HTTP {response.status_code}'
    return error.strerror or type(error).__name__


def _append_rest(url: str, part: Path) -> None:
    # A range counts the bytes that are sent, so the server must not compress them.
    headers = {'User-Agent': USER_AGENT, 'Accept-Encoding': 'identity'}
    if start := size_of(part):
        headers['Range'] = f'bytes={start}-'
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is missing. The caller's checksum tells whether the file is right.
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        length = response.headers.get('Content-Length', '')
        total = start + int(length) if length.isdecimal() else None
        with (
            part.open('ab' if start else 'wb') as file,
            tqdm(total=total, initial=start, unit='B', unit_scale=True) as progress,
        ):
            for chunk in response.iter_content(CHUNK_BYTES):
                progress.update(file.write(chunk))


def _is_unreachable(error: requests.RequestException) -> bool:
    reason = getattr(error.args[0], 'reason', None) if error.args else None
    return isinstance(error, requests.ConnectTimeout) or isinstance(reason, NewConnectionError)


def _is_transient(error: requests.RequestException) -> bool:
    if error.response is None:
        return True
    status = error.response.status_code
    return status in TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _asked_pause(error: requests.RequestException) -> int:
    asked = '' if error.response is None else error.response.headers.get('Retry-After', '')
    return min(int(asked), LONGEST_PAUSE) if asked.isdecimal() else 0
