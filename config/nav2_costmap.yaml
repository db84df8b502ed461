# The camera as a layer of its own in Nav2's local costmap; docs/nav2.md has the reasons.
# Merge it into your parameters, and copy camera_layer into the global costmap too.
local_costmap:
  local_costmap:
    ros__parameters:
      global_frame: odom
      robot_base_frame: base_link
      update_frequency: 10.0
      rolling_window: true
      width: 8
      height: 8
      resolution: 0.05
      robot_radius: 0.18
      plugins: [lidar_layer, camera_layer, inflation_layer]

      lidar_layer:  # your own, or none
        plugin: nav2_costmap_2d::ObstacleLayer
        observation_sources: lidar
        lidar:
          topic: /scan
          data_type: LaserScan
          max_obstacle_height: 2.0
          marking: true
          clearing: true

      camera_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1  # the maximum, so that no layer clears another's marks
        # These heights are in global_frame. The node has already chosen by height above the ground.
        min_obstacle_height: -1000.0
        max_obstacle_height: 1000.0
        observation_sources: marks beams
        marks:
          topic: /dinodepth/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -1000.0
          max_obstacle_height: 1000.0
          obstacle_max_range: 2.5
          expected_update_rate: 0.7  # seconds, despite its name
        beams:
          topic: /dinodepth/scan
          data_type: LaserScan
          marking: false  # or +Inf would mark an arc at the scan's range_max
          clearing: true
          inf_is_valid: true
          min_obstacle_height: -1000.0
          max_obstacle_height: 1000.0
          raytrace_max_range: 4.0
          expected_update_rate: 0.7

      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 0.55
        cost_scaling_factor: 3.0
