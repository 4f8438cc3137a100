"""Progress callbacks. The command line renders them; the library prints nothing."""


class Progress:
    """Receives progress from a long-running function. Subclass it, and pass an instance as `progress`.

    Both methods do nothing by default. They may be called from worker threads and should return quickly.

    Example:
        class PrintedProgress(edgecount.Progress):
            def advance(self, done, total, status):
                print(f"{done} of {total}: {status}")

        edgecount.count("survey/", model="penguin", out="results", progress=PrintedProgress())
    """

    def advance(self, done: float, total: float | None, status: str) -> None:
        """Report how much of the current stage is complete.

        Args:
            done: The amount completed so far (not an increment), in the stage's unit, such as frames or steps.
            total: The stage's total in the same unit, or None if it is unknown, as for a live stream.
            status: One line for display. Its wording may change between releases.
        """

    def note(self, message: str) -> None:
        """Report a message that the user should read, such as a file that failed or an assumption that was made."""


SILENT_PROGRESS = Progress()
