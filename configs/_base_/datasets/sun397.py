_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='sun397/split_zhou_SUN397.json',
        image_folder='sun397/SUN397',
    )
)
