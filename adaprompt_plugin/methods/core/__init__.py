"""What every method is built on: the base class, its state, tuning and the contract."""
