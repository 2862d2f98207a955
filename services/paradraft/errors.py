"""Errors that the user can put right."""


class UserError(Exception):
    """A bad setting, file or request. The message names the cause and is shown as it is."""


class OverloadedError(Exception):
    """A queue is full. The same request may succeed later."""
