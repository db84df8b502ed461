# Nav2's commands pass only while the camera sees. A person's always do, to drive out of the dark.
# twist_mux sends no stop of its own, so the base must halt when commands cease: see docs/nav2.md.
twist_mux:
  ros__parameters:
    use_stamped: false  # as Nav2's commands are by default, up to Jazzy
    topics:
      navigation:
        topic: cmd_vel  # the end of Nav2's chain; give the base cmd_vel_out
        timeout: 0.5
        priority: 10
      joystick:
        topic: cmd_vel_joy
        timeout: 0.5
        priority: 100
    locks:
      blind:
        topic: /dinodepth/blind
        timeout: 0.5  # silence locks too, as when the node has died
        priority: 50
