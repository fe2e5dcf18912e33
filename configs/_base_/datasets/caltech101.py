_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='caltech-101/split_zhou_Caltech101.json',
        image_folder='caltech-101/101_ObjectCategories',
    )
)
