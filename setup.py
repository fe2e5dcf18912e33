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
        'torchvision>=0.21',
        'mmengine>=0.10.7,<1',
        'mmcv-lite>=2.0,<2.4',
        'mmpretrain>=1.2,<2',
        'open_clip_torch>=3.3,<5',
        'beautifulsoup4>=4.12',
        'filelock>=3.13',
        'ftfy>=6.1.1',
        'huggingface_hub>=0.34',
        'jinja2>=3.1',
        'matplotlib>=3.8.4',
        'more-itertools>=10.1',
        'numpy>=1.26',
        'opencv-python>=4.10.0.84',
        'pandas>=2.2.2',
        'pillow>=11.3',
        'pillow-heif>=1',
        'platformdirs>=4',
        'psutil>=5.9.4; sys_platform == "win32"',
        'pydantic>=2',
        'requests>=2.31',
        'safetensors>=0.4.3',
        'scipy>=1.13',
        'submitit>=1.5.1',
        'tabulate>=0.9',
        'tifffile>=2024.2.12',
        'timm>=1.0.17',
        'tqdm>=4.66',
        'transformers>=4.57.1',
        'urllib3>=2.0.7',
    ],
    extras_require=dict(
        demo=['scikit-learn>=1.4.2'],
        onnx=['onnxscript>=0.7.2'],
        test=[
            'hypothesis',
            'markdown-it-py',
            'onnxruntime',
            'onnxscript',
            'playwright',
            'pytest',
            'pytest-xdist',
            'scikit-learn',
            'tensorboard',
        ],
        lint=['import-linter', 'mypy', 'ruff'],
    ),
)
