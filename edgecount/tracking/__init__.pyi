from .frame_tracks import KeyframeTracks as KeyframeTracks
from .track_table import TrackIds as TrackIds
from .tracker import Tracker as Tracker
