"""The table, the sorted tree and the classifier, which the page has written into the project."""

import threading
from pathlib import Path
from typing import Any

from ....utils.errors import abridge
from ..loop import ReviewLoop
from ..shipping import export_model, sort_images, write_labels
from ..web import as_text
from .refits import Refits

FILES = dict(
    table='predictions.csv',
    links='sorted',
    copies='sorted',
    onnx='classifier.onnx',
    int8='classifier-int8.onnx',
    safetensors='classifier.safetensors',
)


class Outputs:
    def __init__(self, review: ReviewLoop, refits: Refits, project: Path) -> None:
        self.written: dict[str, Path] = {}  # Only these can be downloaded.
        self._review, self._refits, self._project = review, refits, project
        self._lock = threading.Lock()

    def write(self, kind: str) -> dict[str, Any]:
        path, kept = self._project / FILES[kind], []
        with self._lock:
            if kind == 'table':
                write_labels(self._review, path)
                self._review.write_table()
            elif kind in ('links', 'copies'):
                kept = sort_images(self._review, path, copy=kind == 'copies')
            else:
                # While torch traces a model, it replaces the weights that a fit would read.
                with self._refits.pause:
                    export_model(self._review, path, int8=kind == 'int8')
            self.written[kind] = path
        remark = f'Copies kept, since they may be the last: {abridge(kept, 3)}.' if kept else ''
        name = path.name if path.is_file() else None
        return dict(path=as_text(str(path)), file=name, remark=as_text(remark))
