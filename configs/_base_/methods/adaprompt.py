model = dict(
    type='AdaPrompt',
    prompts=dict(
        type='PromptEnsemble',
        templates=['an image of a {}.', 'a colorful image of a {}.', 'a noisy picture of a {}.'],
    ),
    buffer=dict(type='ConfidenceBuffer', capacity=64, threshold=0.7),
    optimizer=dict(type='AdamW', lr=0.005),
    # Tuned prompts would confirm their own mistakes: see docs/methods/adaprompt.md.
    labels_from='untouched',
)
