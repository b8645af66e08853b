"""The restart that gets huge pages."""

import os
import sys

import pytest

from vit_jax.runtime import allocator


@pytest.mark.parametrize(
    ("modes", "tunables", "restarts"),
    [
        ("always [madvise] never", None, True),
        ("always [madvise] never", "the.users=own", False),
        ("[always] madvise never", None, False),
        ("always madvise [never]", None, False),
    ],
)
def test_a_command_restarts_once_and_only_if_that_helps(
    monkeypatch, tmp_path, modes, tunables, restarts
):
    (file := tmp_path / "enabled").write_text(modes)
    started = []

    def execve(_, words, environment):
        started.append(words)
        monkeypatch.setattr(os, "environ", environment)

    monkeypatch.setattr(allocator, "_HUGE_PAGES", file)
    monkeypatch.setattr(allocator, "_suits", lambda: True)
    monkeypatch.setattr(os, "environ", {"GLIBC_TUNABLES": tunables} if tunables else {})
    monkeypatch.setattr(os, "execve", execve)
    monkeypatch.setattr(sys, "orig_argv", ["python", "-u", "-m", "vit_jax.main", "a b"])
    for _ in range(2):
        allocator.restart_for_huge_pages()
    assert started == [[sys.executable, "-u", "-m", "vit_jax.main", "a b"]] * restarts
