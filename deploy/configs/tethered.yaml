# A stills camera that the autopilot triggers. With this `source`, install.sh sets up gphoto2 to download its photos.
# Set the camera's clock, and shoot JPEG. docs/flying.md lists the keys.
model: penguin  # or the path of your model.onnx
source: /var/lib/edgecount/inbox
latency_s: 0.03  # from trigger to exposure; 0 if the hot shoe is wired to the autopilot
mavlink: /dev/ttyTHS1,921600
out: /var/lib/edgecount/flights

# The planned height (m) and ground speed (m/s), for `edgecount doctor`.
height: 200
speed: 18
