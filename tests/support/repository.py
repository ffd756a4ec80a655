import subprocess

from tests.support.servers import program


class Repository:
    """A git repository on this machine, for a DAG bundle to clone."""

    def __init__(self, folder):
        self.folder = folder
        self._git("init", "--initial-branch=main")
        self.commit({"README.md": "DAGs"})

    def commit(self, files):
        """Write these texts by their paths, or remove the files for None. Returns the commit's hash."""
        for name, text in files.items():
            (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                file.unlink()
            else:
                file.write_text(text)
        self._git("add", "--all")
        self._git(
            "-c", "user.name=Tests", "-c", "user.email=tests@example.com", "commit", "--no-gpg-sign", "-m", "Change"
        )
        return self._git("rev-parse", "HEAD")

    def _git(self, *arguments):
        return subprocess.check_output([program("git"), *arguments], cwd=self.folder, text=True).strip()
