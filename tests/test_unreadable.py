"""A file that cannot be read is an error. It is never taken for one that does not exist."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from sca.cache.store import Store
from sca.settings.layers import read_layers
from sca.workflow import trainer

NOBODY = 65534


@contextmanager
def deny_access(path):
    """Permissions do not apply to root, so root takes another user's identity meanwhile."""
    user_id = os.geteuid()
    Path().chmod(0o755)
    path.chmod(0)
    os.seteuid(user_id or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user_id)
        path.chmod(0o755)


@pytest.mark.parametrize("denied_path", ["store/resume", "store/resume/key"])
def test_an_unreadable_resume_state_does_not_restart_its_run(denied_path):
    store = Store(Path("store"))
    (store.create_directory("resume") / "key").touch()
    with deny_access(Path(denied_path)), pytest.raises(PermissionError, match="store/resume/key"):
        trainer._load_resume_state(store, SimpleNamespace(key="key"))


def test_an_unreadable_project_config_is_not_skipped():
    Path("project").mkdir()
    Path("project/config.yaml").write_text("scale: quick")
    with deny_access(Path("project")), pytest.raises(PermissionError):
        read_layers([], {}, home=Path("project"))
