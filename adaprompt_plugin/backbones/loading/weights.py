"""Finding and loading the open_clip model for a name and `pretrained`."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import constants as hub
from huggingface_hub import hf_hub_download
from torch.overrides import TorchFunctionMode

from ...utils.errors import UserError, first_line, unknown
from ...utils.files import cache_dir
from ...utils.log import warn
from .checkpoints import loadable, parts_of, read_weights, whole_of
from .hub_tokenizer import hub_tokenizer
from .metadata import (
    CONFIG,
    HUB,
    LOCAL,
    QUICK_GELU,
    USUAL_TAGS,
    check_folder,
    config_beside,
    hub_repository,
    is_transformers_folder,
    preprocessing_of,
    published_tag,
    published_tags,
    tag_of_file,
    with_activation,
)
from .transformers_folder import CONFIG as SAVED
from .transformers_folder import PROCESSORS, SavedModel, weights_in
from .transformers_weights import converted

RESNET_STRIDE = 32


@dataclass(frozen=True)
class Weights:
    """A checked pair of `name` and `pretrained`. Making one downloads and loads nothing."""

    name: str
    pretrained: str | None

    @classmethod
    def find(cls, name: str, pretrained: str | None) -> 'Weights':
        name = str(name)
        if name.startswith((LOCAL, HUB)):
            # A shipped config leaves its tag behind when only the name is overridden.
            if pretrained not in (None, *USUAL_TAGS):
                raise UserError(f'{name} brings its own weights: leave out pretrained.')
            if name.startswith(LOCAL):
                check_folder(folder := Path(name.removeprefix(LOCAL)).expanduser().resolve())
                name = f'{LOCAL}{folder}'
            return cls(name, None)

        folder = Path(name).expanduser()
        is_saved = is_transformers_folder(folder) and name not in open_clip.list_models()
        if is_saved or (folder / CONFIG).is_file():
            return cls.find(LOCAL + name, pretrained)
        name = name.replace('/', '-')
        if name not in open_clip.list_models():
            raise unknown('backbone', name, open_clip.list_models())
        if pretrained is None:
            return cls(name, None)
        plain = name.removesuffix(QUICK_GELU)
        if tag := published_tag(name, pretrained) or published_tag(plain, pretrained):
            return cls(with_activation(name, tag), pretrained)
        path = Path(pretrained).expanduser()
        if (path / CONFIG).is_file():
            raise UserError(f'{pretrained} holds a whole model. Give it with --backbone instead.')
        if is_transformers_folder(path):
            return cls.find(f'{LOCAL}{path}', None)
        if not path.is_file():
            tags = ', '.join(open_clip.list_pretrained_tags_by_model(plain)) or 'it has none'
            raise UserError(
                f'pretrained={pretrained!r} is neither a file nor a tag of {name} ({tags}). '
                'Give one with --pretrained.'
            )
        path = whole_of(path)
        if is_transformers_folder(path.parent) and path == weights_in(path.parent):
            return cls.find(f'{LOCAL}{path.parent}', None)  # Its config says what the model is.
        # In Hugging Face's cache, the link's path identifies the model. Its target's does not.
        while path.is_symlink() and not hub_repository(path):
            path = path.parent / path.readlink()
        path = path.parent.resolve() / path.name
        tag = tag_of_file(name, path) or config_beside(name, path)
        return cls(with_activation(name, tag) if tag else name, str(path))

    @property
    def random(self) -> bool:
        return self.pretrained is None and not self.name.startswith((LOCAL, HUB))

    @property
    def tag(self) -> dict[str, Any]:
        return published_tag(self.name, self.pretrained or '')

    @property
    def saved_model(self) -> SavedModel | None:
        """The model's folder if transformers wrote it, or else None."""
        folder = Path(self.name.removeprefix(LOCAL))
        is_saved = self.name.startswith(LOCAL) and is_transformers_folder(folder)
        return SavedModel.read(folder) if is_saved else None

    def architecture(self) -> Any:
        """Plain values for what the image features depend on, besides the weights."""
        if saved := self.saved_model:
            return saved.tower('vision')
        return self.name if self.name.startswith(HUB) else open_clip.get_model_config(self.name)

    def local_files(self) -> list[Path]:
        """The user's own files behind this model, which may change under the same name."""
        if self.name.startswith(LOCAL):
            folder = Path(self.name.removeprefix(LOCAL))
            files = (path for path in folder.glob('[!.]*') if path.is_file())
            return sorted(path for path in files if path.suffix not in ('', '.md'))  # Skip READMEs.
        if not self.pretrained or self.tag:
            return []
        file = Path(self.pretrained)
        beside = [CONFIG] if config_beside(self.name, file) else []
        beside += [SAVED, *PROCESSORS] if file.with_name(SAVED).is_file() else []
        return [file, *parts_of(file), *filter(Path.is_file, map(file.with_name, beside))]

    def load(self) -> tuple[Any, Any]:
        """The open_clip model and its tokenizer."""
        try:
            with quiet_libraries():
                file = self._download() if self.tag else self.pretrained
                tokenizer = self.tokenizer()
            if saved := self.saved_model:
                return self._create_saved(saved), tokenizer
            if self.random:
                return self._create(), tokenizer
            if not file:  # open_clip finds the weights in the folder or on the hub.
                with _SkipRandomInit():
                    return self._create(), tokenizer
            model = self._create_from(Path(file))
            length = getattr(model, 'context_length', None)
            if length and length != tokenizer.context_length and not self.tag:
                tokenizer = self.tokenizer(length)
            return model, tokenizer
        except UserError:
            raise
        except Exception as error:  # Three libraries read these files, each with its own errors.
            if self.name.startswith(HUB):
                advice = (
                    f'{_offline_note()}Download the files of https://huggingface.co/'
                    f'{self.name.removeprefix(HUB)} into a folder, '
                    'and pass --backbone local-dir:FOLDER.'
                )
            else:
                advice = 'Check that its weights are present, complete, and for this architecture.'
            raise UserError(f'Cannot load {self.name} ({first_line(error)}). {advice}') from error

    def _create(self, **options: Any) -> Any:
        with quiet_libraries(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Random weights are the same every time.
            return open_clip.create_model(self.name, require_pretrained=not self.random, **options)

    def _create_saved(self, saved: SavedModel) -> Any:
        weights = converted(read_weights(saved.weights()))
        with torch.random.fork_rng(devices=[]), _SkipRandomInit():
            model = saved.model()
        model.load_state_dict(weights)
        return model

    def _create_from(self, file: Path) -> Any:
        with loadable(file) as (path, contents), _SkipRandomInit():
            stated = self.tag or tag_of_file(self.name, file)
            if not stated and contents.from_transformers and file.with_name(SAVED).is_file():
                saved = SavedModel.read(file.parent)
                stated = dict(saved.preprocessing(), quick_gelu=saved.quick_gelu)
            stated = stated or config_beside(self.name, file)
            if not stated and contents.from_openai:
                stated = published_tags(self.name).get('openai', dict(quick_gelu=True))
            preprocessing = preprocessing_of(stated) or self._usual_preprocessing()
            if not stated and self.name + QUICK_GELU in open_clip.list_models():
                warn(
                    f'{file} does not state its activation, so it runs with GELU, as {self.name} '
                    f'does. Weights that were trained with QuickGELU need {self.name}{QUICK_GELU}.'
                )
            return self._create(
                pretrained=path,
                force_preprocess_cfg=preprocessing,
                **(dict(quick_gelu=bool(stated.get('quick_gelu'))) if stated else {}),
                **self._input_sizes(contents.shapes),
            )

    def _input_sizes(self, shapes: Mapping[str, torch.Size]) -> dict[str, int]:
        """The input sizes that the file has. Otherwise open_clip would interpolate positions."""
        config, sizes = open_clip.get_model_config(self.name), {}
        vision, text = config.get('vision_cfg', {}), config.get('text_cfg', {})
        strides = {'visual': vision.get('patch_size'), 'visual.attnpool': RESNET_STRIDE}
        for tower, stride in strides.items():
            if stride and (shape := shapes.get(f'{tower}.positional_embedding')):
                side, cells = vision.get('image_size', 224), math.isqrt(shape[0] - 1)
                if isinstance(side, int) and side // stride != cells:
                    sizes['force_image_size'] = cells * stride
        shape = shapes.get('positional_embedding') or shapes.get('text.positional_embedding')
        if shape and (length := shape[0] - bool(text.get('embed_cls'))) != text.get(
            'context_length'
        ):
            sizes['force_context_length'] = length
        return sizes

    def _usual_preprocessing(self) -> dict[str, Any]:
        """A checkpoint does not state its preprocessing, so we take the model's usual one."""
        options = {name: preprocessing_of(tag) for name, tag in published_tags(self.name).items()}
        usual = max(options.values(), key=list(options.values()).count, default={})
        if others := [name for name, option in options.items() if option != usual]:
            warn(
                f'{self.pretrained} is assumed to take the usual preprocessing of {self.name}. The '
                f'weights of {", ".join(others)} take another: put their {CONFIG} beside the file.'
            )
        return usual

    def _text_config(self) -> dict[str, Any]:
        if self.name.startswith(HUB):
            file = hf_hub_download(self.name.removeprefix(HUB), CONFIG)
            config = json.loads(Path(file).read_bytes()).get('model_cfg', {})
        else:
            config = open_clip.get_model_config(self.name)
        return config.get('text_cfg') or {}

    def tokenizer(self, context_length: int | None = None) -> Any:
        if saved := self.saved_model:
            source: str | None = 'the model'
        else:
            source = (text_cfg := self._text_config()).get('hf_tokenizer_name')
        try:
            if saved:
                tokenizer = saved.tokenizer()
            elif source and not self.name.startswith(LOCAL):
                tokenizer = hub_tokenizer(text_cfg, context_length)
            else:
                tokenizer = open_clip.get_tokenizer(self.name, context_length=context_length)
            # Without its files, transformers makes a tokenizer to which every word is unknown.
            inner = getattr(tokenizer, 'tokenizer', None)
            if source and inner is not None and len(inner) <= len(inner.all_special_tokens) + 1:
                raise FileNotFoundError('it has no vocabulary')
            return tokenizer
        except ImportError as error:
            raise UserError(
                f'The tokenizer of {self.name} needs a library ({first_line(error)}). '
                'Run: pip install sentencepiece'
            ) from error
        except Exception as error:
            if not source or isinstance(error, UserError):
                raise
            if self.name.startswith(LOCAL):
                advice = f'Put the tokenizer files of {source} into that folder.'
            else:
                advice = (
                    f'{_offline_note()}Where there is a network, run the same command, and copy '
                    'the cached folder '
                    f'models--{source.replace("/", "--")} into {hub.HF_HUB_CACHE}.'
                )
            raise UserError(f'Cannot load the tokenizer of {self.name}. {advice}') from error

    def _download(self) -> str:
        by_hand = cache_dir() / 'weights' / f'{self.name}-{self.pretrained}.safetensors'
        if by_hand.is_file():
            return str(by_hand)
        try:
            return open_clip.download_pretrained(self.tag)
        except (OSError, RuntimeError) as error:
            repository, _, file = self.tag.get('hf_hub', '').rpartition('/')
            files = file or 'open_clip_model.safetensors, or else open_clip_pytorch_model.bin,'
            page = f'{files} from https://huggingface.co/{repository}/tree/main'
            raise UserError(
                f'Cannot download the weights of {self.name}. {_offline_note()}Fetch '
                f'{page if repository else self.tag["url"]} and save it as {by_hand}.'
            ) from error


class _SkipRandomInit(TorchFunctionMode):
    """Skips the random initialisation, which takes longer than loading the real weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, '__name__', None) in ('normal_', 'uniform_', 'kaiming_uniform_'):
            tensor = args[0] if args else kwargs['tensor']
            if isinstance(tensor, torch.nn.Parameter):
                tensor.detach().zero_()
                return tensor
        return func(*args, **kwargs or {})


def _offline_note() -> str:
    return 'HF_HUB_OFFLINE is set: unset it, or do as follows. ' if hub.HF_HUB_OFFLINE else ''


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the libraries' logs, since we report a failure in one line."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
