"""The exceptions and the warning that ortopt raises."""


class Error(Exception):
    """The base of all."""


class ModelError(Error):
    """The model or its weights cannot be read."""


class PipelineError(Error):
    """A pipeline, pass, option or target is wrong. Nothing has run."""


class OptimizeError(Error):
    """A pass refused the model, or the result cannot be written."""


class PassError(OptimizeError):
    """A pass broke the graph, or raised the exception that is this one's `__cause__`."""


class VerificationError(OptimizeError):
    """The result does not compute what the source does. Nothing was written."""


class EditError(Error):
    """An edit was refused, or the edits so far do not make a valid model."""


class StaleError(Error):
    """A node, value or model is no longer there, or cannot be used now."""


class ModelWarning(UserWarning):
    """What the command line prints as a warning: a defect that remains, or a result that could not be verified."""
