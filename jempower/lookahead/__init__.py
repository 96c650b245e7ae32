"""From a model and a state to the channel of its action sequences, and its capacity."""
