"""The state of delayed scaling, the `autocast` scope, and the gradient function that advances the state."""
