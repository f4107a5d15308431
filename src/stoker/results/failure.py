"""What the log of a failed job says about its failure."""

from msgspec import Struct

from stoker.wording import one_line


class JobFailure(Struct, frozen=True, kw_only=True):
    """The line that matters in a failed job's log, and what it means."""

    kind: str = ""
    """Such as `network` or `gpu-memory`. Empty if no rule fits."""
    title: str = ""
    """The kind in words."""
    line: str = ""
    step: int = 0
    """The number of the step that failed, or 0 for the job itself."""
    step_name: str = ""
    line_number: int = 0
    """The line's number in that step's log, or 0 if it comes from a test report or from Stoker."""
    tests: tuple[str, ...] = ()
    """If the line is a test's, that test and then the other failed ones, up to a limit."""
    signature: str = ""
    """Equal for jobs that failed in the same way. Empty if nothing is known of the way."""
    infrastructure: bool = False
    """Whether another try could avoid the failure."""
    advice: str = ""
    """What to do about a set-up failure, which a sweep would only repeat. Empty for other failures."""
    flags: tuple[str, ...] = ()
    """The flags of its run, such as `--input`, that a command needs to repeat it."""
    matrix: tuple[str, ...] = ()
    """The values of `--matrix` that pick the job's leg."""

    def describe(self) -> str:
        """Return a sentence that quotes the line, or an empty string if there is none."""
        if not self.line:
            return ""
        title = one_line(self.title) or "the log says"
        place = f" ({one_line(self.tests[0])})" if self.tests else ""
        return f'{title[0].upper()}{title[1:]}: "{self.line.removesuffix(".")}"{place}.'
