"""The life of a step, on which all that takes part in training depends."""
