"""Rules about NaN, infinity and lost precision."""
