import pytest


@pytest.fixture(scope="session")
def executor(analysis_executor):
    return analysis_executor
