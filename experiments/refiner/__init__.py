"""The dense depth refiner, with its renderer, training and evaluation. See README.md."""
