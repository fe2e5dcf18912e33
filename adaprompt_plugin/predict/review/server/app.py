"""The server's routes. A request names an image by its number, and never gives a path."""

import io
from typing import Annotated, Any

from flask import Flask, Response, abort, request, send_file
from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError
from werkzeug.exceptions import HTTPException

from ....utils.errors import UserError
from ....utils.files import digest
from .. import web
from .guard import guard
from .outputs import FILES, Outputs
from .session import Session

SIDES = dict(small=320, large=1280, full=4096)
MOST_BYTES = 2**24


def make_app(session: Session, outputs: Outputs, token: str) -> Flask:
    app, review = Flask(__name__, static_folder=None), session.review
    app.config['MAX_CONTENT_LENGTH'] = MOST_BYTES
    guard(app, token)
    image_number = Annotated[int, Field(ge=0, lt=len(review.paths))]
    answer = Annotated[str, Field(min_length=1)] | None
    changes = list[tuple[image_number, answer, answer]]

    @app.get('/')
    def page() -> str:
        state = session.sync()
        data = dict(session.predictions(), state=state, key=digest(token))
        return ''.join(web.render('live', review.paths, review.fingerprints, data))

    @app.get('/images/<int:image>')
    def picture(image: int) -> Response:
        if image >= len(review.paths) or not (side := SIDES.get(request.args.get('size', ''))):
            abort(404)
        # The browser gets the pixels that the model saw, whatever the file's format.
        picture = review.catalog.read(review.paths[image], side=side // 2)
        picture.thumbnail((side, side))
        picture.save(encoded := io.BytesIO(), 'JPEG', quality=92, subsampling=0, comment=b'')
        headers = {'Cache-Control': 'private, max-age=3600'}
        return Response(encoded.getvalue(), headers=headers, mimetype='image/jpeg')

    @app.post('/api/sync')
    def sync() -> dict[str, Any]:
        return session.sync(_given('changes', changes), _given('since', NonNegativeInt))

    @app.post('/api/predictions')
    def predictions() -> dict[str, Any]:
        return session.predictions()

    @app.post('/api/quality')
    def quality() -> dict[str, Any]:
        return dict(classes=session.quality())

    @app.post('/api/hunt')
    def hunt() -> dict[str, Any]:
        return dict(images=session.hunt(_given('name', str)))

    @app.post('/api/class')
    def check_class() -> dict[str, Any]:
        return dict(name=session.check_class(_given('name', str)))

    @app.post('/api/outputs/<kind>')
    def write_output(kind: str) -> dict[str, Any]:
        return outputs.write(kind) if kind in FILES else abort(404)

    @app.get('/outputs/<kind>')
    def download(kind: str) -> Response:
        if not (path := outputs.written.get(kind)) or not path.is_file():
            abort(404)
        return send_file(path.absolute(), as_attachment=True)

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def failed(error: Exception) -> tuple[dict[str, str], int]:
        return dict(error=web.as_text(str(error))), 409

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> tuple[dict[str, str | None], int]:
        return dict(error=error.description), error.code or 500

    return app


def _given(name: str, kind: Any) -> Any:
    body = request.get_json()
    try:
        return TypeAdapter(kind).validate_python(body.get(name) if isinstance(body, dict) else None)
    except ValidationError:
        abort(400, f'The request has no valid {name}.')
