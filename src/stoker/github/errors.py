"""The ways in which a request to GitHub can fail."""

from stoker.errors import MachineError, StokerError


class GitHubRefusedError(StokerError):
    """GitHub refused the request, and would refuse it again."""

    def __init__(self, code: int, explanation: str, exception_type: str = "") -> None:
        super().__init__(f"GitHub answered {code}: {explanation}")
        self.code = code
        self.exception_type = exception_type
        """How the service behind scale sets names the reason. The REST API names none."""


class GitHubUnavailableError(MachineError):
    """The request failed, but may succeed later."""


class GitHubServerError(GitHubUnavailableError):
    """GitHub was reached, and failed at this request."""

    def __init__(self, message: str, retry_after: float | None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimitError(GitHubUnavailableError):
    """A rate limit forbids requests for `seconds`. `answer` has GitHub's status and words, if the request was sent."""

    def __init__(self, reason: str, seconds: float, answer: str = "") -> None:
        super().__init__(reason)
        self.seconds = seconds
        self.answer = answer


class MalformedReplyError(StokerError):
    """The reply is not what GitHub would send. It may come from a proxy, or from a wrong address."""


class ReplyTooLargeError(StokerError):
    """The reply's body exceeds the size that the caller allows."""
