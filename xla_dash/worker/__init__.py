"""What runs inside a training process: observing it, and applying the toggles."""
