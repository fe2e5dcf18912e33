_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(type='TinyImageNetC', data_root='data', severity=3, names='lemma')
)
