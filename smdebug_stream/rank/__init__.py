"""What runs inside a training process, whatever its framework. It never imports Ray."""
