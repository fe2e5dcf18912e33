_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='dtd/split_zhou_DescribableTextures.json',
        image_folder='dtd/images',
    )
)
