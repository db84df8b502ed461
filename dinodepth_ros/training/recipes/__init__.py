"""The training recipes: each selects the trainable parameters and the losses."""
