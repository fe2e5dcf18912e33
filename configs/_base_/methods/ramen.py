model = dict(
    type='Ramen',
    prompts=dict(
        type='PromptEnsemble',
        templates=[
            'itap of a {}.',
            'a bad photo of the {}.',
            'a origami {}.',
            'a photo of the large {}.',
            'a {} in a video game.',
            'art of the {}.',
            'a photo of the small {}.',
        ],
    ),
    capacity=7500,
    neighbours=50,
    beta=5.0,
    lr=0.01,
)
