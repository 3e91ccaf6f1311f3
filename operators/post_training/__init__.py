"""Rules about reinforcement learning, preference tuning and mixtures of experts."""
