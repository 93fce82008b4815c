"""The heavy steps of a pass, on plain tensors: the vocabulary loss and attention."""
