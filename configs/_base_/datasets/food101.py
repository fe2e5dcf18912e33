_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='food-101/split_zhou_Food101.json',
        image_folder='food-101/images',
    )
)
