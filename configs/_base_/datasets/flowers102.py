_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='oxford_flowers/split_zhou_OxfordFlowers.json',
        image_folder='oxford_flowers/jpg',
    )
)
