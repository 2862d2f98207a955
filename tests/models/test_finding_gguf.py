"""From a name to a GGUF's files."""

import os
import subprocess
import sys

import pytest

from paradraft.core.errors import UserError
from paradraft.models.gguf.finding import find_parts, is_gguf
from support.hub import serving_hub

PARTS = ["m-BF16-00001-of-00002.gguf", "m-BF16-00002-of-00002.gguf"]
FILES = [
    *("m-Q4_K_M.gguf", "m.q4_k.GGUF", "m-F16.gguf", "mmproj-F16.gguf", "m-UD-Q4_K_XL.gguf"),
    *("m-Q8_0.gguf", "other-Q8_0.gguf", "config.json", "dflash-m-Q4_K_M.gguf", *PARTS),
]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in FILES:
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":Q4_K", ["m.q4_k.GGUF"]),
        (":f16", ["m-F16.gguf"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":other-Q8_0.gguf", ["other-Q8_0.gguf"]),
        (":BF16", PARTS),
    ],
)
def test_a_tag_is_a_whole_word_in_any_case(folder, tag, expected):
    assert is_gguf(f"{folder}{tag}")
    assert [path.name for path in find_parts(f"{folder}{tag}")] == expected


@pytest.mark.parametrize(
    ("end", "named"),
    [
        (":Q8_0", "Choose one of m-Q8_0.gguf, other-Q8_0.gguf"),
        (":Q2_K", "No file of .* is Q2_K. It has m-BF16-00001"),
        ("/absent.gguf", "no such file"),
    ],
)
def test_a_name_that_fits_no_one_file_is_refused(folder, end, named):
    with pytest.raises(UserError, match=named):
        find_parts(f"{folder}{end}")


def test_a_drafter_beside_the_model_is_found_as_one(folder):
    assert find_parts(str(folder), of_drafter=True) == [folder / "dflash-m-Q4_K_M.gguf"]


def test_safetensors_come_before_a_gguf_beside_them(folder):
    (folder / "model.safetensors").touch()
    assert not is_gguf(str(folder))


def test_only_the_chosen_parts_are_downloaded_and_only_once(tmp_path, folder):
    def read(name, url, **more):
        program = (
            "from paradraft.models.gguf.finding import find_parts\n"
            f"print(*(path.read_text() for path in find_parts({name!r})))"
        )
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, env=environment | more, text=True).split()

    with serving_hub(folder, "team/m-GGUF", "main") as (url, fetched):
        assert read("team/m-GGUF:bf16", url) == PARTS
        assert {path.rpartition("/")[2] for path in fetched if "/resolve/" in path} == {*PARTS}
        fetched.clear()
        assert read("team/m-GGUF:bf16", url) == PARTS
        assert not fetched
        assert read("team/m-GGUF", url, HF_HUB_OFFLINE="1") == PARTS
        assert read("team/m-GGUF", url) == ["m-Q4_K_M.gguf"]
