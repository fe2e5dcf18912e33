# The piece for each data set, by its split file or else its type. The templates are those of CoOp's
# zero-shot baseline (Zhou et al., IJCV 2022).
prompt_source = dict(
    by_dataset=dict(
        CIFAR10C='photo',
        CIFAR100C='photo',
        TinyImageNetC='photo',
        ImageNetC='photo',
        ImageNetA='photo',
        ImageNetR='photo',
        ImageNetSketch='photo',
        ImageNetV2='photo',
        split_zhou_Caltech101='photo',
        split_zhou_StanfordCars='photo',
        split_zhou_SUN397='photo',
        images_variant_test='aircraft',
        split_zhou_DescribableTextures='dtd',
        split_zhou_EuroSAT='eurosat',
        split_zhou_OxfordFlowers='flowers102',
        split_zhou_Food101='food101',
        split_zhou_OxfordPets='pets',
        split_zhou_UCF101='ucf101',
    )
)
