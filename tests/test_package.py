import subprocess
import sys

import pytest

import rag_circuits as rc


def test_importing_the_package_loads_no_torch():
    names = "rc.Example, rc.Explanation, rc.Passage, dir(rc)"
    code = f"import sys, rag_circuits as rc; {names}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("name", rc.__all__)
def test_every_public_name_resolves(name):
    assert getattr(rc, name).__name__ == name
    assert name in dir(rc)


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="expalin"):
        _ = rc.expalin
