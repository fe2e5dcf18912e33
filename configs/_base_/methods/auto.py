# This project's own method, with one setting for every folder: see docs/methods/auto.md.
model = dict(
    type='Auto',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    broad_templates=True,
    stages=[
        dict(type='ClassShares'),
        dict(type='ClassMeans'),
        dict(type='EvenDiscriminant'),
        dict(type='NeighbourVote'),
        dict(type='Calibration'),
        dict(type='Restraint'),
        dict(type='Doubt'),
        dict(type='TaughtLabels'),
        dict(type='LocalPrior'),
    ],
    memory=4096,
    interval=64,
)
