from .discovery import (
    IMAGE_SUFFIXES as IMAGE_SUFFIXES,
    SUBTITLE_SUFFIXES as SUBTITLE_SUFFIXES,
    TIFF_SUFFIXES as TIFF_SUFFIXES,
    find_images as find_images,
    find_subtitle_file as find_subtitle_file,
    is_video as is_video,
    iter_input_files as iter_input_files,
)
from .images import (
    apply_exif_orientation as apply_exif_orientation,
    has_high_bit_depth as has_high_bit_depth,
    open_image as open_image,
    read_image as read_image,
    read_image_size as read_image_size,
)
from .orthomosaic import (
    OrthomosaicWindow as OrthomosaicWindow,
    open_orthomosaic as open_orthomosaic,
    read_masked_window as read_masked_window,
    read_window as read_window,
)
from .photos import Photo as Photo, collect_photo_notes as collect_photo_notes, read_photo as read_photo
from .rasters import read_raster as read_raster, read_raster_size as read_raster_size
from .rendering import (
    compute_thumbnail_side_px as compute_thumbnail_side_px,
    encode_jpeg as encode_jpeg,
    encode_thumbnails as encode_thumbnails,
    write_overlay as write_overlay,
)
from .video import (
    VideoFile as VideoFile,
    convert_video_frame as convert_video_frame,
    open_container as open_container,
    open_video as open_video,
    read_subtitle_cues as read_subtitle_cues,
)
from .world_files import find_georeference_sidecar as find_georeference_sidecar
