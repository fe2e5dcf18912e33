"""Who may talk to the server: only its own page, in a browser that was given the token.

The token stays in the address. A cookie would also be sent to every other port of this machine.
"""

import base64
import hashlib
import re
import secrets

from flask import Flask, Response, abort, request

from .. import web

# An SSH tunnel may end on another port than the server's own.
LOOPBACK = re.compile(r'(127\.0\.0\.1|localhost|\[::1\])(:\d+)?')


def guard(app: Flask, token: str) -> None:
    script = base64.b64encode(hashlib.sha256(web.script('live').encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{script}'; style-src 'unsafe-inline'; "
        "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )

    @app.before_request
    def refuse_strangers() -> None:
        host = request.headers.get('Host', '')
        if not LOOPBACK.fullmatch(host):
            abort(403, 'The review answers only at 127.0.0.1 or localhost.')
        # A link elsewhere may lead to the page itself, which changes nothing.
        followed = request.path == '/' and request.headers.get('Sec-Fetch-Mode') == 'navigate'
        own_site = request.headers.get('Sec-Fetch-Site', 'none') in ('none', 'same-origin')
        own_origin = request.headers.get('Origin') in (None, f'http://{host}')
        if not (own_origin and (own_site or followed)):
            abort(403, 'The review answers only its own page.')
        if not secrets.compare_digest(request.args.get('token', '').encode(), token.encode()):
            abort(403, 'Open the whole address that the command printed, with its token.')

    @app.after_request
    def restrict(response: Response) -> Response:
        response.headers.setdefault('Cache-Control', 'no-store')
        response.headers['Content-Security-Policy'] = policy
        response.headers['Cross-Origin-Resource-Policy'] = 'same-origin'
        response.headers['Referrer-Policy'] = 'same-origin'
        response.headers['X-Content-Type-Options'] = 'nosniff'
        return response
