"""What RL, distillation and language models add: copies of a model, generation and experts."""
