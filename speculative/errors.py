"""The library's errors. Each message is one line that names the cause, fit to show to a user."""


class SpeculativeError(Exception):
    """The base of every error that this library raises on purpose."""


class LoadError(SpeculativeError):
    """A model or a context could not be made from these files and settings."""


class InputError(SpeculativeError, ValueError):
    """An argument that llama.cpp must not see: it could abort the process."""


class TooLargeError(InputError):
    """An argument for which there is not enough memory now."""


class GrammarError(InputError):
    """A grammar or schema that cannot be compiled."""


class MemoryFullError(SpeculativeError):
    """The shared context has no room for a pass. Nothing was changed."""


class EvaluationError(SpeculativeError):
    """A pass failed, and the memory of its sequences can no longer be trusted."""


class ModelChangedError(SpeculativeError):
    """The file that the weights are mapped from has been overwritten. The engine is of no more use."""


class BackendError(SpeculativeError):
    """The device fails every pass, so the engine is of no more use."""


class OutOfStepError(EvaluationError):
    """A sequence's memory does not stand where its span starts. The pass has not run, and has changed nothing."""
