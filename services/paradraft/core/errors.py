"""Errors that the user can put right."""


class UserError(Exception):
    """A bad setting, file or request. The message names the cause and is shown as it is."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        """For a request, the field at fault and a label that programs can test."""
        super().__init__(message)
        self.param, self.code = param, code


class BrokenModelError(UserError):
    """The model, and not the request, is at fault."""

    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN. Its weights are damaged, or overflow on this text."
        )


class OverloadedError(Exception):
    """A queue or a memory is full. The same request may succeed later."""


def is_lack_of_memory(error: Exception) -> bool:
    """By its words, which are all that torch gives on a CPU, or a worker that did not start."""
    words = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in words or "allocate memory" in words
