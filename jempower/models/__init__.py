"""What a model is: how actions move a state, and what is seen of it."""
