# A USB or thermal camera, flown with no model to collect a first training set. docs/flying.md lists the keys.
record_only: true
source: /dev/video0  # a path in /dev/v4l/by-id is stable across reconnections
camera_size: 1920x1080
hfov: 60  # field of view across the image's longer side, in degrees; measure it for your lens
mavlink: /dev/ttyACM0  # the autopilot's USB port
out: /var/lib/edgecount/flights
min_height: 15  # metres
