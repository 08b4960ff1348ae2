from tests.smhook_torch.diagnosis.conftest import anywhere, same_seed

__all__ = ["anywhere", "same_seed"]
