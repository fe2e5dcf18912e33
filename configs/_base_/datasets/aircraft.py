_base_ = '../loader.py'

test_dataloader = dict(
    dataset=dict(
        type='CoOpSplit',
        data_root='data',
        split_file='fgvc_aircraft/images_variant_test.txt',
        image_folder='fgvc_aircraft/images',
    )
)
