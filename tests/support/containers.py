"""Archives, videos and servers that hold a user's images."""

import io
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from werkzeug.serving import WSGIRequestHandler, make_server


def write_tar(path, members):
    """Each member is a name or a `TarInfo`, with its bytes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, 'w') as tar:
        for name, data in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, 'w', method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return str(path)


def members_of(paths, root):
    return [(Path(path).relative_to(root).as_posix(), Path(path).read_bytes()) for path in paths]


def counting_frames(count):
    """Each frame shows its number in eight black or white stripes."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1)
    return (255 * bits).repeat(8, 1)[:, None, :, None].repeat(32, 1).repeat(3, 3)


def number_in(image):
    return int(np.packbits(np.asarray(image)[16, 4::8, 1] > 127)[0])


def write_video(path, frames, times=None, group=10, codec='libx264', adjust=None, **muxer):
    """By default there are ten frames a second. `times` are in milliseconds."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    unit = Fraction(1, 1000) if times else Fraction(1, 10)
    with av.open(str(path), 'w', options=muxer) as container:
        stream = container.add_stream(codec, 10)
        stream.height, stream.width = frames[0].shape[:2]
        context = stream.codec_context
        context.time_base, context.gop_size, context.thread_count = unit, group, 1
        context.options = dict(crf='12', sc_threshold='0' if codec == 'libx264' else '1000000000')
        conversion = (adjust and adjust(stream)) or {}
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame = frame.reformat(format='yuv420p', threads=1, **conversion)
            frame.pts, frame.time_base = time, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def serving(app):
    """Serves a WSGI application on loopback. Yields its address, and the requests so far."""
    requests = []

    def noting(environment, start):
        requests.append((environment['REQUEST_METHOD'], environment['PATH_INFO']))
        return app(environment, start)

    server = make_server('127.0.0.1', 0, noting, threaded=True, request_handler=Quiet)
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f'127.0.0.1:{server.port}', requests
    finally:
        server.shutdown()
        thread.join()
