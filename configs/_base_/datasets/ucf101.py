_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='ucf101/split_zhou_UCF101.json',
        image_folder='ucf101/UCF-101-midframes',
    )
)
