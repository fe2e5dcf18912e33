# `auto` with an input filter and a tuned image tower: see docs/methods/auto_tower.md.
model = dict(
    type='AutoTower',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    budget=1.16,
)
