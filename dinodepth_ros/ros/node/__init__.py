"""The rclpy node: the runtime's only importer of rclpy."""
