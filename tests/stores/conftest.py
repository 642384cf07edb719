from tests.swap.conftest import disk  # noqa: F401
