"""The parts of a training step beside the layers: the loss and the optimizer."""
