# `position` is CoOp's CLASS_TOKEN_POSITION, which a checkpoint does not hold.
prompt_source = dict(coop='data/prompt_learner/model.pth.tar-50', position='end')
