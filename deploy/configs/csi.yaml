# A CSI camera fixed to the airframe, with the autopilot on the 40-pin header. docs/flying.md lists the keys.
model: penguin  # or the path of your model.onnx
source: csi:0
camera_size: 3840x2160  # must be one of the sensor's modes
camera_fps: 30
hfov: 70  # field of view across the image's longer side, in degrees; measure it for your lens
latency_s: 0.08  # from exposure to the frame's arrival; measure it for your camera
mavlink: /dev/ttyTHS1,921600
out: /var/lib/edgecount/flights
min_height: 15  # metres; excludes the take-off site

# The planned height (m) and ground speed (m/s), for `edgecount doctor`.
height: 120
speed: 12
