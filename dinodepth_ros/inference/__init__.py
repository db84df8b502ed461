"""The back ends that run the network, and the checks on them."""
