model = dict(
    type='AdaPrompt',
    prompts=dict(
        type='PromptEnsemble',
        templates=['an image of a {}.', 'a colorful image of a {}.', 'a noisy picture of a {}.'],
    ),
    # Its growth is the one change from the paper's text: see docs/methods/adaprompt.md.
    buffer=dict(type='GrowingBuffer', capacity=64, threshold=0.7),
    optimizer=dict(type='AdamW', lr=0.005),
)
