"""torch modules and their loaders. Only these import torch in the runtime."""
