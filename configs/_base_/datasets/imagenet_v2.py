_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='ImageNetV2', data_root='data', names='lemma'))
