# A gimbal camera and an autopilot on the aircraft's Ethernet. docs/flying.md lists the keys.
model: sheep  # or the path of your model.onnx
animal_px: 24  # at the planned height; required, since this model has no animal size in metres
source: rtsp://192.168.144.25:8554/main.264  # SIYI's address
hfov: 80  # field of view across the image's longer side, in degrees; do not zoom in flight
latency_s: 0.25  # from exposure to the frame's arrival; measure it for your camera
mavlink: udpin:0.0.0.0:14550  # this link also carries the gimbal angles
out: /var/lib/edgecount/flights
min_height: 15  # metres

# The live page for a tablet, at http://AIRCRAFT:8640/?token=TOKEN. Generate a token with `openssl rand -hex 12`.
# host: 0.0.0.0
# token:

# The planned height (m) and ground speed (m/s), for `edgecount doctor`.
height: 60
speed: 8
