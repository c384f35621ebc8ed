import pytest

from memsaver.machine import cards


def test_a_card_that_is_not_there_has_no_address():
    assert cards.pci_bus_id(None) is None and cards.pci_bus_id(1000) is None


@pytest.mark.parametrize(("answer", "free"), [("1500", 1500 * 2**20), ("[N/A]", None), ("", None)])
def test_free_memory_is_what_the_driver_reports(answer, free, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cards.free_bytes("0000:01:00.0") is None
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\n[ "$3" = --id=0000:01:00.0 ] && echo "{answer}"\n')
    program.chmod(0o755)
    assert cards.free_bytes("0000:01:00.0") == free
