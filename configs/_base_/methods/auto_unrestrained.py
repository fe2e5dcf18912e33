# `auto` without its safeguards, for streams that are known to hold all their classes.
_base_ = 'auto.py'

model = dict(
    probes=32,
    stages=[
        dict(type='ClassShares'),
        dict(type='ClassMeans'),
        dict(type='EvenDiscriminant'),
        dict(type='NeighbourVote'),
        dict(type='Calibration'),
        dict(type='TaughtLabels'),
        dict(type='LocalPrior'),
    ],
)
