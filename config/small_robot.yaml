# A params_file for driving by the camera. Put in your own robot's heights.
/**:
  ros__parameters:
    camera_height: 0.25  # of the lens; without it, a parked robot is blind and may never start
    min_obstacle_height: 0.05
    max_obstacle_height: 0.9  # the robot's height, and a margin
