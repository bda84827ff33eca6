"""Train on noisy inputs and get the model that clean inputs would have given."""
