"""Depth labels from lidar, depth cameras, landmarks, focal stacks and structured light."""
