from concurrent.futures import ThreadPoolExecutor

import pytest

from rag_circuits.core.resources import atomic_write, bundled, cache_dir


def test_bundled_files_are_found_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "[smoke]" in bundled("settings.ini").read_text()


def test_the_cache_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", "mine")
    assert cache_dir() == tmp_path / "mine"
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", "")
    assert "rag_circuits" in cache_dir().parts


def test_a_failed_write_keeps_the_old_file_and_leaves_no_litter(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as draft:
        draft.write_text("ne")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_concurrent_writers_never_show_a_mixed_file(tmp_path):
    path = tmp_path / "new" / "file"

    def write_then_read(letter):
        with atomic_write(path) as draft:
            draft.write_text(letter * 50_000)
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert all(text == text[0] * 50_000 for text in pool.map(write_then_read, "abcd" * 10))
    assert list(path.parent.iterdir()) == [path]
