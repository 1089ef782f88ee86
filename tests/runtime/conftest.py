from models.conftest import pair_in, saved

__all__ = ["pair_in", "saved"]
