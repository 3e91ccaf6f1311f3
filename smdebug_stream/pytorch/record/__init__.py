"""Records each kind of value in a step: activations, gradients, weights and signals."""
