from .colony import generate_colony as generate_colony
from .recording import (
    SimulatedFlight as SimulatedFlight,
    record_flight as record_flight,
    write_photo as write_photo,
    write_tlog as write_tlog,
)
