_base_ = '../loader.py'

# <domain>/<class>/<image>. domains=['photo', 'sketch'] plays only those, in that order.
test_dataloader = dict(dataset=dict(type='DomainFolders', data_root='data/domains'))
