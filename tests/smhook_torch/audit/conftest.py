from tests.smhook_torch.diagnosis.conftest import same_seed  # noqa: F401
