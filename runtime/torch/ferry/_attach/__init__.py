"""`ferry.attach`: one call that makes a model's training step fit its GPU."""
