"""The ROS interface: messages, the bridge to the pipeline, the node and its launch files."""
