"""The update: models, losses, optimizers and schedules."""
