_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='ImageNetSketch', data_root='data', names='lemma'))
