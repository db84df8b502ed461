"""Failures that the user can fix. Entry points print the message; anything else is a bug."""

import sys

from dinodepth_ros.core.dependencies import get_install_hint


def format_error(error: Exception, module_name: str = "") -> str:
    """Return the message for `error`; an ImportError gets one line with its cause and a fix.

    `module_name` is the module that was being imported, for errors whose `name` is unset.
    """
    if not isinstance(error, ImportError):
        return str(error)
    module_name = error.name or module_name or "a library"
    if isinstance(error, ModuleNotFoundError):
        fix = get_install_hint(module_name) or (
            "activate the environment that has it, or install it there"
        )
    else:
        fix = "it is installed but does not load; `dinodepth doctor` checks each library"
    cause = " ".join(str(error).split())
    return f"{sys.executable} cannot import {module_name} ({cause}): {fix}"


class DinoDepthError(Exception):
    """Its message names the cause and, if there is one, a suggested fix."""


class BadMessageError(DinoDepthError):
    """One input message is unusable; processing continues without it."""


class BackendUnavailableError(DinoDepthError):
    """This backend cannot run on this machine; another may."""


class EngineError(DinoDepthError):
    """This precision variant fails or is inaccurate; a higher-precision one may work."""
