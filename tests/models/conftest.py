import pytest

from disagg.models.loader.config import ModelFiles


@pytest.fixture
def asked(monkeypatch):
    """The names of the files that have been asked for, which for a model on the hub would have been downloaded."""
    names, find = [], ModelFiles.find
    monkeypatch.setattr(ModelFiles, "find", lambda files, name: names.append(name) or find(files, name))
    return names
