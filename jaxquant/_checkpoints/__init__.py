"""What the readers of other tools' checkpoints share."""
