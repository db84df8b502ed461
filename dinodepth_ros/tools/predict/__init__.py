"""`dinodepth predict`: relative depth of images and videos."""
