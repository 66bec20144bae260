"""An output folder. It has one writer at a time, and bytes that rankfold did not write are never replaced."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rankfold.errors import InputError, OutputInUseError
from rankfold.storage.folder import BUDGET_FOLDERS, TEMPORARY, new_holder
from rankfold.storage.hashing import file_digest
from rankfold.storage.locations import is_remote, open_folder
from rankfold.storage.manifest import MANIFEST, Manifest, checksum

log = logging.getLogger(__name__)

REPORT = "report.json"
# Written from the report, for people, who may edit or replace them.
CARD, PAGE = DOCUMENTS = ("README.md", "report.html")
# The key of a checkpoint that `rankfold export` wrote.
CONVERTED = "converted"
_LOCK = ".rankfold."  # starts the names of the lock's files
# A bound on what the manifest gains when it records one more file or document.
_ENTRY_BYTES = 250


def _is_transient(name: str) -> bool:
    return name.startswith((TEMPORARY, _LOCK))


class Output:
    def __init__(self, location: str, limit: int | None = None) -> None:
        """`limit` is the most bytes that the folder may take."""
        self.folder, self.limit = open_folder(location), limit

    @contextmanager
    def exclusive(self, holder: str | None = None) -> Iterator[None]:
        """Keeps out every other writer. Leaves no file behind, and no folder that it made and is empty."""
        folder = self.folder
        with ExitStack() as held:
            try:
                if not is_remote(folder.location) and not folder.exists(""):
                    held.callback(folder.remove_if_empty)
                held.enter_context(folder.exclusive(holder or new_holder(), OutputInUseError, _LOCK))
                held.callback(self._remove_lock_files)
                for name in folder.names():
                    if name.startswith(TEMPORARY):  # a killed writer's
                        folder.remove(name)
            except OSError as error:
                raise InputError(f"output: cannot write to {folder.location}: {error}") from None
            yield

    def _remove_lock_files(self) -> None:
        with suppress(OSError):  # they keep nobody out
            self.folder.remove(f"{_LOCK}holder")
            self.folder.remove(f"{_LOCK}lock")

    def _names(self) -> set[str]:
        try:
            return {name for name in self.folder.names() if not _is_transient(name)}
        except OSError as error:
            raise InputError(f"output: cannot use {self.folder.location}: {error}") from None

    def is_job_result(self) -> bool:
        manifest = Manifest.read(self.folder)
        if manifest.key is not None:
            return manifest.key != CONVERTED
        return manifest.documents is not None or (bool(manifest.files) and self.folder.exists(REPORT))

    def is_finished(self) -> bool:
        return Manifest.read(self.folder).key is not None

    def _other_file(self, name: str) -> InputError:
        return InputError(
            f"output: {self.folder.location} holds other files, such as {name}; name a new or empty folder"
        )

    def check(self) -> dict[str, str]:
        """Refuses a folder that holds anything of the user's, a changed file of ours included.

        Returns the checksums of our files that are there.
        """
        if not (names := self._names()):
            return {}
        manifest, found = Manifest.read(self.folder), {}
        listed = manifest.earlier | manifest.files
        ours = {MANIFEST, *(name.split("/")[0] for name in listed)}
        for name in sorted(names - ours - {*((REPORT, *DOCUMENTS) if self.is_job_result() else ())}):
            if not (name.startswith(BUDGET_FOLDERS) and self.folder.is_folder(name)):
                raise self._other_file(name)
        if REPORT in names:
            listed.setdefault(REPORT, None)  # earlier releases kept no checksum of it
        for name, expected in listed.items():
            if digest := manifest.checksum_now(self.folder, name):
                if expected and digest not in (expected, manifest.earlier.get(name)):
                    raise self.changed(name)
                found[name] = digest
        return found

    def changed(self, name: str) -> InputError:
        return InputError(
            f"output: {self.folder.location}/{name} was edited or damaged after rankfold wrote it. To keep "
            "it, name another output; to have it written again, delete it or move it away"
        )

    def holds(self, key: str) -> bool:
        """Whether this is the finished, whole export that `key` stands for."""
        manifest = Manifest.read(self.folder)
        return manifest.key == key and {*manifest.files, REPORT} <= self.check().keys()

    def size(self, without: Iterable[str] = ()) -> int:
        """The bytes that the folder takes once its writer has ended."""
        return sum(map(self.folder.size, self._names() - set(without)))

    def _our_documents(self) -> list[str]:
        return [name for name in DOCUMENTS if self.origin_of(name)]

    def other_files(self) -> dict[str, int]:
        """The bytes of what a new checkpoint leaves in place: budgets' folders and the user's documents."""
        names = {name for name in self._names() if name.startswith(BUDGET_FOLDERS) or name in DOCUMENTS}
        return {name: self.folder.size(name) for name in sorted(names - set(self._our_documents()))}

    def room_for(self, *names: str) -> float:
        """The bytes that a file may take, if it replaces `names`. The user's documents are never replaced."""
        if self.limit is None:
            return float("inf")
        replaced = {*names} - {*DOCUMENTS} | {*names} & {*self._our_documents()}
        return self.limit - self.size(without=replaced) - _ENTRY_BYTES

    def check_size(self, size: int) -> None:
        if self.limit is not None and size > self.limit:
            others = "".join(f"move {name} away, " for name in list(self.other_files())[:1])
            raise InputError(
                f"size: {self.folder.location} would take {size} bytes with all its files, which is over "
                f"{self.limit}; {others}evaluate on fewer corpora, or raise `size`"
            )

    def _refuse_unlisted(self, names: Iterable[str], ours: Mapping[str, str]) -> None:
        for name in names:
            if name not in ours and self.folder.exists(name):
                raise self._other_file(name)

    @contextmanager
    def staging(
        self, key: str, scratch: str | None = None, digests: Mapping[str, str] = {}
    ) -> Iterator[Path]:
        """Yields a folder to fill, and then publishes it. An earlier result stays whole until then.

        `digests` may be filled meanwhile, with the checksums that the files' writers took.
        """
        with self.folder.workspace(scratch) as staged:
            yield staged
            files = (path for path in sorted(staged.rglob("*")) if path.is_file())
            paths = {path.relative_to(staged).as_posix(): path for path in files}
            self._publish(key, paths, {name: digests.get(name) or file_digest(paths[name]) for name in paths})

    def _publish(self, key: str, paths: dict[str, Path], digests: dict[str, str]) -> None:
        earlier = self.check()  # hours may have passed since the job began
        self._refuse_unlisted(paths, earlier)
        manifest = Manifest(
            key=None, files={**digests}, earlier=earlier, documents=None if key == CONVERTED else {}
        )
        if self.limit is not None:
            sizes = [*(path.stat().st_size for path in paths.values()), *self.other_files().values()]
            self.check_size(sum(sizes) + len(manifest.model_dump_json(indent=2, exclude={"earlier"})))
        self.remove_documents()
        manifest.write(self.folder)
        # `config.json` goes first and comes last, so a half-published folder does not load.
        for name in sorted(earlier, key="config.json".__ne__):
            self.folder.remove(name)
            self.folder.remove_if_empty(name.rpartition("/")[0])
        for name in sorted(paths, key="config.json".__eq__):
            self.folder.move_in(paths[name], name)
        manifest.key, manifest.earlier = key, {}
        manifest.take_stamps(self.folder)
        manifest.write(self.folder)

    def update(self, files: Mapping[str, bytes]) -> None:
        """Replaces or adds small files of a finished output, where they differ. The shards stay."""
        found, manifest = self.check(), Manifest.read(self.folder)
        self._refuse_unlisted(files, found)
        before = manifest.model_copy(deep=True)
        manifest.files |= {name: checksum(content) for name, content in files.items()}
        if stale := [name for name in files if found.get(name) != manifest.files[name]]:
            manifest.earlier |= {name: found[name] for name in stale if name in found}
            manifest.write(self.folder)
        for name in stale:
            self.folder.write(name, files[name])
        manifest.earlier = {name: digest for name, digest in manifest.earlier.items() if name not in files}
        manifest.take_stamps(self.folder)
        if stale or manifest != before:
            manifest.write(self.folder)

    def origin_of(self, document: str) -> str | None:
        """What a document was written from. None if it is missing, or not as we wrote it."""
        manifest = Manifest.read(self.folder)
        ours = (manifest.documents or {}).get(document)
        return ours.get(manifest.checksum_now(self.folder, document) or "") if ours else None

    def remove_documents(self, names: Iterable[str] = DOCUMENTS) -> None:
        """Only those that are as we wrote them."""
        for name in set(names) & set(self._our_documents()):
            self.folder.remove(name)

    def write_document(self, name: str, origin: str, render: Callable[[], bytes | None]) -> None:
        """Leaves the file alone if it is the user's, or was written from `origin` already.

        `render` gives None for a document that is to be left out.
        """
        earlier = self.origin_of(name)
        if earlier == origin:
            return
        if earlier is None and name in self.folder.names():
            log.warning(
                "%s/%s is yours, so it stays, and may not describe this result. Move it away for a new one.",
                self.folder.location,
                name,
            )
            return
        if (content := render()) is None:
            self.remove_documents([name])
            return
        manifest = Manifest.read(self.folder)
        # Both versions are ours, as the job may stop between the two writes.
        ours = {checksum(self.folder.read(name)): earlier} if earlier else {}
        manifest.documents = (manifest.documents or {}) | {name: ours | {checksum(content): origin}}
        manifest.write(self.folder)
        self.folder.write(name, content)
