# What --fast costs in accuracy. Run: adaprompt sweep fast
seeds = [0]

runs = {
    'Zero-shot': dict(config='zeroshot_cifar10c'),
    'Zero-shot, fast': dict(config='zeroshot_cifar10c', fast=True),
    'Auto': dict(config='auto_unrestrained_cifar10c'),
    'Auto, fast': dict(config='auto_unrestrained_cifar10c', fast=True),
}
# Each is a folder of class folders, as data/eurosat/forest/1.jpg.
real_sets = ['eurosat', 'dtd', 'caltech101', 'sketch']

parts = dict(
    real=dict(
        title='Real sets',
        methods=runs,
        conditions=[dict(dataset='class_folders', data_root=f'data/{name}') for name in real_sets],
        show='summary',
    ),
    cifar10=dict(title='CIFAR-10-C', methods=runs, show=['summary', 'domains']),
)
