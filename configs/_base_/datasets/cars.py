_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='stanford_cars/split_zhou_StanfordCars.json',
        image_folder='stanford_cars',
    )
)
