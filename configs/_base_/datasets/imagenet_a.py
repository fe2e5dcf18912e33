_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='ImageNetA', data_root='data', names='lemma'))
