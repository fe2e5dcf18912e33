from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
CONFIG_FOLDERS = [
    '_base_',
    *(f'_base_.{name}' for name in ('backbones', 'datasets', 'methods', 'prompts', 'protocols')),
    'experiments',
]

setup(
    name='adaprompt',
    version=run_path(str(HERE / 'adaprompt_plugin/version.py'))['__version__'],
    description='Test-time prompt tuning for CLIP, as a plugin for MMPretrain',
    long_description=(HERE / 'README.md').read_text('utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    python_requires='>=3.11.4',
    packages=[
        *find_packages(include=['adaprompt_*']),
        'adaprompt_plugin.configs',
        *(f'adaprompt_plugin.configs.{folder}' for folder in CONFIG_FOLDERS),
    ],
    package_dir={'adaprompt_plugin.configs': 'configs'},
    package_data={
        'adaprompt_plugin.experiments.reports': ['*.csv', '*.html'],
        'adaprompt_plugin.predict.review': ['page.*'],
    },
    entry_points={'console_scripts': ['adaprompt = adaprompt_cli:main']},
    install_requires=[
        'torch>=2.6',
        'torchvision',
        'mmengine>=0.10.7,<1',
        'mmcv-lite>=2.0,<2.4',
        'mmpretrain>=1.2,<2',
        'open_clip_torch>=3.3,<5',
        'filelock',
        'huggingface_hub',
        'jinja2',
        'matplotlib',
        'more-itertools',
        'numpy',
        'opencv-python',
        'pandas>=2.1',
        'pillow>=11.3',
        'pillow-heif>=1',
        'platformdirs',
        'pooch',
        'pydantic>=2',
        'safetensors',
        'scipy',
        'submitit',
        'tabulate',
        'timm',
        'tqdm',
    ],
    extras_require=dict(
        demo=['scikit-learn'],
        hf=['transformers'],
        large=['faiss-cpu'],
        onnx=['onnxscript'],
        test=[
            'faiss-cpu',
            'hypothesis',
            'markdown-it-py',
            'onnxruntime',
            'onnxscript',
            'playwright',
            'pytest',
            'pytest-xdist',
            'scikit-learn',
            'tensorboard',
            'transformers',
        ],
        lint=['import-linter', 'mypy', 'ruff'],
    ),
)
