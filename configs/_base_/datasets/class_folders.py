_base_ = '../loader.py'

# <class>/<image>
test_dataloader = dict(dataset=dict(type='ClassFolders', data_root='data/classes'))
