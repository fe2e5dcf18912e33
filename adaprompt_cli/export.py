"""Turn adapted state into a classifier that onnxruntime or plain open_clip can use."""

import argparse

from .options import add_export_options, add_model_options, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('config', nargs='?', help='the config that was run, needed only for a method of your own')
    add('state', help="a run's adapted.pth, or what predict --save-state wrote")
    add('--out', required=True, metavar='FILE', help='a .onnx or .safetensors file')
    add_export_options(parser)
    add_model_options(parser, encodes=False)


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.predict.model_spec import specify_model
    from adaprompt_plugin.predict.outputs.export import check_export, export_classifier
    from adaprompt_plugin.utils.files import refuse_overwriting
    from adaprompt_plugin.utils.privacy import Privacy

    options = {name: getattr(args, name) for name in ('backbone', 'pretrained', 'prompts', 'amp')}
    spec = specify_model(args.config, None, state=args.state, overrides=overrides(args), **options)
    refuse_overwriting(
        {'--out': args.out}, [('STATE', args.state), *spec.description.input_files()]
    )
    check_export(spec.method, args.out, args.int8)
    model = spec.build()
    with Privacy([args.state]).applied():
        export_classifier(model, args.out, args.int8, args.flag_unfamiliar)
    print(f'Saved {args.out}')
