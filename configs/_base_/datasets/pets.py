_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='oxford_pets/split_zhou_OxfordPets.json',
        image_folder='oxford_pets/images',
    )
)
