"""Errors that carry an HTTP status, and their JSON form."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.errors import MachineError, StokerError


class ErrorDetails(Struct):
    message: str
    hint: Annotated[str, Meta(description="What to do next. It may be empty.")]


class ErrorDocument(Struct):
    """The body of every error response of the API."""

    error: ErrorDetails


class HttpError(StokerError):
    """A request that is refused, with the HTTP status `code`."""

    def __init__(self, code: int, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.code = code


def http_status(error: StokerError) -> int:
    if isinstance(error, HttpError):
        return error.code
    return 503 if isinstance(error, MachineError) else 409
