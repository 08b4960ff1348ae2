"""Everything that smhook raises. Names that smdebug had are kept."""


class SMHookError(Exception):
    """Base of all smhook's errors."""


class ConfigError(SMHookError, ValueError):
    """A wrong argument, variable or configuration file. It is never swallowed."""


class InvalidCollectionConfiguration(ConfigError):
    """A selected collection is unknown and has no members."""


class StorageError(SMHookError, OSError):
    """A place that cannot be read or written."""


class StoreBusy(StorageError):
    """Until the deadline, the store only asked to be tried later, as S3 does when it throttles."""


class RunNotFound(StorageError, FileNotFoundError):
    """The path holds no run."""


class UnsupportedFormat(SMHookError):
    """The run was written by a newer smhook."""


class DamagedData(SMHookError):
    """Stored bytes fail their checksum or make no sense. The message has file and offset."""


class UnsupportedTensor(SMHookError, TypeError):
    """A value that has no stored form."""


class MissingFeature(SMHookError):
    """This version of the framework lacks a private name that a part of the hook needs."""


class StopTraining(SMHookError):
    """A rule fired under `on_finding="stop"`."""


class StepUnavailable(SMHookError, LookupError):
    """The job has passed this step without saving it."""


class StepNotYetAvailable(SMHookError, LookupError):
    """The job has not reached this step."""


class WaitTimeout(StepNotYetAvailable, TimeoutError):
    """The job did not reach this step in the time allowed."""


class NoMoreData(SMHookError, LookupError):
    """The job ended before this step."""


class TensorUnavailable(SMHookError, LookupError):
    """The run has no tensor of this name."""


class TensorUnavailableForStep(SMHookError, LookupError):
    """The step was saved without this tensor, or without this form of it."""


class ShapeUnavailableForStep(TensorUnavailableForStep):
    """The step has no shape for this tensor."""


class InvalidWorker(SMHookError, LookupError):
    """The run has no worker of this name."""


class RuleEvaluationConditionMet(SMHookError):
    """A rule run by `invoke_rule` fired."""


class InsufficientInformationForRuleInvocation(SMHookError):
    """A rule lacks the data that it needs."""


SMDebugError = SMHookError
MissingCollectionFiles = RunNotFound
IndexReaderException = DamagedData
