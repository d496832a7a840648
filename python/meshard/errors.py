"""The exception that meshard raises."""

from meshard.typing import ErrorCode


class Error(RuntimeError):
    """A call was refused, or has failed.

    The message's first line says it all. After an error that leaves the ranks out of step, more
    lines show where they are. `flight_record` then lists this rank's last operations.
    """

    def __init__(
        self, message: str, code: ErrorCode = "invalid_argument", flight_record: str = ""
    ) -> None:
        super().__init__(message)
        self.code = code
        self.flight_record = flight_record
