test_dataloader = dict(
    batch_size=64,
    sampler=dict(type='DefaultSampler', shuffle=True),  # shuffle=False is file order.
    collate_fn=dict(type='default_collate'),
)
