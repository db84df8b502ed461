"""Decodes rclpy and rosbags messages to pipeline inputs."""
