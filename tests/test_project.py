import re
import subprocess
from pathlib import Path

import pytest

from ec2ddp.console import Console
from ec2ddp.errors import UsageError
from ec2ddp.runs import project, shell_jobs
from ec2ddp.runs.resolving import files_of
from ec2ddp.settings.job import Job

FILES = [
    *(
        "train.py",
        "src/pkg/data/x.py",
        "data/big.csv",
        "data/keep.txt",
        "notes/a.md",
        ".env",
        "app/.env.local",
    ),
    *(
        "myenv/pyvenv.cfg",
        "myenv/lib/site.py",
        "conda/conda-meta/history",
        "__pycache__/a.pyc",
        "ec2ddp-runs/r/x",
    ),
    *("née\tfile.py", ".aws/credentials", "state/clusters/default/id_ed25519"),
]
SENT = {".gitignore", ".ec2ddpignore", "train.py", "src/pkg/data/x.py", "data/keep.txt", "née\tfile.py"}


def git(folder, *args):
    subprocess.run(
        ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.com", *args],
        check=True,
        capture_output=True,
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EC2DDP_HOME", str(tmp_path / "state"))
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / ".gitignore").write_text("data/*\n!data/keep.txt\n")
    (tmp_path / ".ec2ddpignore").write_bytes("notes/\r\n\r\n# a comment\r\n".encode("utf-8-sig"))
    return tmp_path


def test_without_git_the_ignore_files_still_count(folder):
    assert set(project.scan(folder).files) == SENT


def test_git_s_view_with_uncommitted_work_and_inner_repositories(folder):
    git(folder, "init")
    (folder / "deleted.py").touch()
    git(folder, "add", "--force", "train.py", "deleted.py", "data/big.csv", ".env", "myenv")
    git(folder, "commit", "-m", "start")
    (folder / "deleted.py").unlink()
    (folder / "vendor").mkdir()
    (folder / "vendor/lib.py").touch()
    git(folder / "vendor", "init")
    assert set(project.scan(folder).files) == SENT | {"data/big.csv", "vendor/lib.py"}
    assert set(project.scan(folder / "src").files) == {"pkg/data/x.py"}


def test_a_big_upload_gets_a_warning_that_names_its_cause(folder, capsys):
    with open(folder / "weights.bin", "wb") as file:
        file.truncate(3 * 10**9)
    files_of(Job("train.py", project=str(folder))).warn(Console())
    assert "weights.bin (3.0 GB)" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignore_file_as_people_save_it(folder, encoding):
    (folder / ".ec2ddpignore").write_bytes("notes/\r\nnée*\r\n".encode(encoding))
    assert set(project.scan(folder).files) == SENT - {"née\tfile.py"}


def test_a_comment_in_an_old_encoding_spoils_no_ignore_file(folder):
    (folder / ".ec2ddpignore").write_bytes("# café\nnotes/\n".encode("latin-1"))
    assert set(project.scan(folder).files) == SENT


def test_a_shell_script_that_bash_would_misread_is_refused(tmp_path):
    def check(content):
        (tmp_path / "a.sh").write_bytes(content)
        shell_jobs.check_shell_scripts(Job("a.sh", project=str(tmp_path)), ["a.sh"])

    for fine in (b"", b"true", "# café\ntrue\n".encode(), "# café\ntrue\n".encode("latin-1")):
        check(fine)
    for saved in (b"true\r\n", "true\n".encode("utf-8-sig"), "true\n".encode("utf-16")):
        with pytest.raises(UsageError, match="dos2unix"):
            check(saved)


def test_one_module_chooses_the_encoding_of_users_files():
    choosing = re.compile(
        r"""["']utf.?(8.sig|16|32)|detect_encoding|BOM_|\\ufeff|\\xef\\xbb|\\xff\\xfe|\\xfe\\xff"""
        r"""|["'](latin.?1|cp1252)|chardet|charset_normalizer""",
        re.IGNORECASE,
    )
    top = Path(__file__).parents[1] / "src/ec2ddp"
    found = [str(path.relative_to(top)) for path in top.rglob("*.py") if choosing.search(path.read_text())]
    assert found == ["core/files/text.py"]
