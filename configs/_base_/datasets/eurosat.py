_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='eurosat/split_zhou_EuroSAT.json',
        image_folder='eurosat/2750',
    )
)
