import pytest

from stoker.cli.option_values import read_secrets
from stoker.errors import StokerError

TEXT = """\
# a comment
plain = a b#c  # another
export QUOTED="x\\ny \\"z\\" # kept"
KEY='first
second\\n'

EMPTY=
URL=https://host/?a=b"""
VALUES = {
    "PLAIN": "a b#c",
    "QUOTED": 'x\ny "z" # kept',
    "KEY": "first\nsecond\\n",
    "EMPTY": "",
    "URL": "https://host/?a=b",
}


@pytest.mark.parametrize("data", [TEXT.encode(), f"{TEXT} \n".replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_forms_of_a_dotenv_file(tmp_path, data):
    (tmp_path / "s").write_bytes(data)
    assert read_secrets(["url=flag"], [tmp_path / "s"]) == VALUES | {"URL": "flag"}
    assert read_secrets([], [tmp_path / "s"]) == VALUES


@pytest.mark.parametrize("line", ["hunter2", 'B="hunter2', "B: hunter2", "B='a' hunter2"])
def test_a_mistake_is_located_and_not_quoted(tmp_path, line):
    (tmp_path / "s").write_text(f"A=1\n{line}\n")
    with pytest.raises(StokerError, match="s:2: ") as caught:
        read_secrets([], [tmp_path / "s"])
    assert "hunter2" not in caught.value.message.partition("s:2: ")[2] + caught.value.hint
