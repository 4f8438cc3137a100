"""The exceptions that the command line prints without a traceback."""


class InputError(ValueError):
    """An argument, option or input file is invalid. All edgecount functions raise this for errors a user can correct.

    `str(error)` names the argument or file (with the line, for text files), the cause and, where one is known, the
    remedy. It has one line per cause and can be shown to a user unchanged. The command line prints it and exits with
    status 2.

    Example:
        try:
            edgecount.count("survey/", model="penguin", out="results")
        except edgecount.InputError as error:
            print(error)
    """


class GpuError(RuntimeError):
    """The GPU failed. The cause is not the frame, so the run stops instead of marking every frame as failed."""
