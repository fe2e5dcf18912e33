_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='ImageNetC', data_root='data', severity=5, names='lemma'))
