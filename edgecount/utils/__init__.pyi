from .buffer_pool import allocate_pooled_array as allocate_pooled_array, release_idle_buffers as release_idle_buffers
from .cache import KeyframeCache as KeyframeCache
from .concurrency import count_usable_cores as count_usable_cores, map_ordered as map_ordered
from .config import StrictModel as StrictModel, validate_settings as validate_settings
from .csv_reader import (
    CsvRow as CsvRow,
    CsvTable as CsvTable,
    UnknownTableError as UnknownTableError,
    is_number as is_number,
    normalize_name as normalize_name,
    read_csv_table as read_csv_table,
    read_text as read_text,
    reduce_column_name as reduce_column_name,
)
from .csv_writer import (
    CategoricalField as CategoricalField,
    NumberField as NumberField,
    RowField as RowField,
    escape_formula as escape_formula,
    format_csv_row as format_csv_row,
    format_csv_rows as format_csv_rows,
    format_numeric_csv_rows as format_numeric_csv_rows,
    render_rows as render_rows,
)
from .errors import GpuError as GpuError, InputError as InputError
from .files import replace_file as replace_file, sync_directory as sync_directory
from .network import is_loopback as is_loopback
from .output_guard import (
    MANIFEST_NAME as MANIFEST_NAME,
    adopt_outputs as adopt_outputs,
    check_not_inputs as check_not_inputs,
    check_outputs as check_outputs,
    get_file_states as get_file_states,
    read_manifest as read_manifest,
    record_outputs as record_outputs,
)
from .progress import SILENT_PROGRESS as SILENT_PROGRESS, Progress as Progress
from .timestamps import format_iso_utc as format_iso_utc
from .yaml_reader import read_yaml as read_yaml
