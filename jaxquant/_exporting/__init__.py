"""What the writers of all file formats share."""
