_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='ImageNetR', data_root='data', names='lemma'))
