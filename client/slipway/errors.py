"""The errors that a call can raise."""


class SlipwayError(Exception):
    """The base of all Slipway errors. Raised itself when the server fails on a sound request."""


class InvalidRequest(SlipwayError):
    """The request is at fault. Sending it again will not help."""


class Overloaded(SlipwayError):
    """The model's queue is full. Send the request again later."""


class Unavailable(SlipwayError):
    """The server cannot be reached, or is not ready."""


class DeadlineExceeded(Unavailable):
    """No answer came within the client's timeout."""


class TurnedAway(Unavailable):
    """A server that is stopping did no work on the request. Another replica may take it at once."""
