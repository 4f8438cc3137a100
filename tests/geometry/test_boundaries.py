import pytest
import shapely

from edgecount.geometry.boundaries import read_boundaries
from edgecount.utils import InputError

KML = """<?xml version="1.0" encoding="UTF-8"?>
<kml xmlns="http://www.opengis.net/kml/2.2"><Document><Folder>
  <Placemark><name>Camp</name><Point><coordinates>10,50,0</coordinates></Point></Placemark>
  <Placemark><name>Île nord</name><Polygon>
    <outerBoundaryIs><LinearRing><coordinates>
      10,50,0 14,50,0 14,52,0 10,52,0 10,50,0
    </coordinates></LinearRing></outerBoundaryIs>
    <innerBoundaryIs><LinearRing><coordinates>
      11,50.5 12,50.5 12,51.5 11,51.5 11,50.5
    </coordinates></LinearRing></innerBoundaryIs>
  </Polygon></Placemark>
</Folder></Document></kml>
"""


def test_kml_polygons_are_read_with_their_holes(tmp_path):
    path = tmp_path / "plots.kml"
    path.write_text(KML, encoding="utf-8")
    [plot] = read_boundaries(path)
    shape = shapely.geometry.shape(plot["geometry"])
    assert (plot["name"], shape.bounds, shape.area) == ("Île nord", (10, 50, 14, 52), 7)


@pytest.mark.parametrize(
    ("text", "message"), [(KML[:-30], "not readable"), (KML.replace("14,", "500000,"), "not longitude and latitude")]
)
def test_truncated_or_projected_kml_is_rejected(tmp_path, text, message):
    path = tmp_path / "plots.kml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_boundaries(path)
