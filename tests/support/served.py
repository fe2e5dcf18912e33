"""`adaprompt review` in a process of its own, and requests to it as its page sends them."""

import json
import os
import re
import select
import signal
from urllib.parse import urlsplit

import pytest
import requests
from photos import CLASSES
from trouble import DEADLINE


class Served:
    def __init__(self, start, *arguments, **env):
        self.fork, self.printed = start.fork('review', *arguments, **{'DISPLAY': '', **env}), ''
        out = self.fork.readers[0].fileno()
        while 'Ctrl-C' not in self.printed:
            assert select.select([out], [], [], DEADLINE)[0], self.printed
            more = os.read(out, 4096)
            assert more, self.fork.outcome()
            self.printed += more.decode()
        self.address = re.search(r'http://\S+', self.printed)[0]
        self.port, self.pid = urlsplit(self.address).port, self.fork.process.pid

    def request(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False  # A proxy must not see requests to this machine.
            address = path if '://' in path else self.address.replace('/?', f'/{path}?')
            return session.request(method, address, **options)

    def sync(self, *changes):
        reply = self.request('POST', 'api/sync', json=dict(changes=changes, since=0))
        assert reply.ok, reply.text
        return reply.json()

    def answers(self):
        """By path, as a new tab gets them."""
        html = self.request('GET', '').text
        data = json.loads(re.search(r'id="data">(.*?)</script>', html)[1])
        return {data['paths'][image]: text for image, text in data['state']['changed'] if text}

    def stop(self, number=signal.SIGINT):
        os.kill(self.pid, number)
        return self.fork.outcome()


@pytest.fixture
def serve(start, tiny_clip):
    """Starts a review of the folder `photos`."""

    def serve(*flags, classes=CLASSES, **env):
        common = ['photos', *(['--classes', *classes] if classes else []), '--backbone', tiny_clip]
        return Served(start, *common, *flags, **env)

    return serve
