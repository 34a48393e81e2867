"""`linearize`: Performer attention in pretrained models, and their checkpoints."""
