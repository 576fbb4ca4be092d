"""Makes a rank import the user's source from the launch's store, under the files' original paths."""

import _io
import io
import linecache
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from importlib import machinery, util
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from everstep.launch.run_state.source_store import (
    GENERATED_PACKAGE,
    SourceFile,
    SourceStore,
    read_source_file,
)
from everstep.recovery.errors import InputError
from everstep.recovery.rank_status import RankStatus
from everstep.recovery.user_code import is_installed, source_metadata

_TIMESTAMP_RESOLUTION_S = 0.05
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def _normalize_path(path: str) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (`Path.resolve` reads the file system)


class SourceHooks:
    """Hooks the reading of source, so that any finder, `spec_from_file_location` and `runpy` are covered."""

    def __init__(self, store: SourceStore, script: str, status: RankStatus, *, is_restart: bool) -> None:
        self.store = store
        self._status = status
        self._is_restart = is_restart
        self._script = _normalize_path(script)
        self._started_at = time.time() - _TIMESTAMP_RESOLUTION_S
        self._open_code = io.open_code
        self._update_line_cache = linecache.updatecache
        self._get_path_stats = machinery.SourceFileLoader.path_stats

    def install(self) -> None:
        def get_path_stats(loader: machinery.SourceFileLoader, path: str) -> Mapping[str, Any]:
            """Cached bytecode is used only if it was compiled from the stored version."""
            if source := self._import_source(path, loader.name):
                return {"mtime": source.modified_at, "size": source.size}
            return self._get_path_stats(loader, path)

        machinery.SourceFileLoader.path_stats = get_path_stats  # type: ignore[assignment]
        io.open_code = _io.open_code = self._open_source
        linecache.updatecache = self._cache_lines
        sys.path_hooks.insert(0, self._create_finder)
        for entry in list(sys.path_importer_cache):
            if _normalize_path(entry) in self.store.sources.directories:
                del sys.path_importer_cache[entry]

    def is_added_after_launch(self, path: str) -> bool:
        """Return True if a restart must ignore the module or package at `path`, which the launch lacked."""
        directory, name = os.path.split(path)
        if not self._is_restart or name in self.store.sources.directories[directory]:
            return False
        if self._is_written_by_this_process(path):
            return False
        self.store.read_updates()  # another process may have generated and imported it
        return not any(f"{stored}/".startswith(f"{path}/") for stored in self.store.sources.files)

    def _is_written_by_this_process(self, path: str) -> bool:
        return Path(path).stat().st_ctime >= self._started_at

    def _create_finder(self, entry: str) -> machinery.FileFinder:
        if _normalize_path(entry) not in self.store.sources.directories:
            raise ImportError("the directory is not in the source store", path=entry)
        return _StoreFinder(entry, self)

    def _import_source(self, original_path: str, module_name: str = "") -> SourceFile | None:
        """Return the stored version of a file that is about to run, or None if it is not the user's."""
        path = _normalize_path(original_path)
        if path not in self.store.sources.files:
            if not path.endswith(".py") or is_installed(path):
                return None
            if path.startswith(tempfile.gettempdir() + os.sep) and self._is_written_by_this_process(path):
                return None
            self.store.add_file(path, self._status, scan_directory=GENERATED_PACKAGE not in Path(path).parts)
        source = self.store.sources.files[path]
        # `inspect` accepts a deleted file only if it has an entry.
        linecache.cache.setdefault(original_path, (lambda: None,))
        if name := self._get_fact_name(path, module_name):
            # This key is stored in checkpoints.
            source_metadata[f"the source of {name}"] = source.digest
        return source

    def _get_fact_name(self, path: str, module_name: str) -> str | None:
        """Return the file's name in the run metadata, which does not depend on the checkout's location."""
        script_directory = Path(self._script).parent
        if Path(path).is_relative_to(script_directory):
            return str(Path(path).relative_to(script_directory))
        if not module_name or module_name.startswith("everstep."):
            return None
        return module_name.replace(".", "/") + ("/__init__.py" if path.endswith("/__init__.py") else ".py")

    def _open_source(self, path: str) -> IO[bytes]:
        if not (source := self._import_source(path)):
            return self._open_code(path)
        if source.content is None and (current := read_source_file(path)).digest == source.digest:
            source = current
        if source.content is None:
            raise InputError(
                f"{path} has changed since the launch, and the source store had no capacity for it. "
                "Launch the job again to resume with the new code."
            )
        return io.BytesIO(source.content)

    def _cache_lines(self, filename: str, module_globals: Any = None) -> list[str]:
        source = self.store.sources.files.get(_normalize_path(filename))
        if not source or source.content is None:
            return self._update_line_cache(filename, module_globals)
        text = util.decode_source(source.content).removesuffix("\n")
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[filename] = (source.size, None, lines, filename)  # with no mtime, it never expires
        return lines


class _StoreFinder(machinery.FileFinder):
    """Finds the modules that a directory had at the launch, even if they have been moved or deleted."""

    def __init__(self, entry: str, hooks: SourceHooks) -> None:
        super().__init__(entry, *_LOADERS)
        self._hooks = hooks

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        sources = self._hooks.store.sources
        base = os.path.join(self.path, fullname.rpartition(".")[2])  # noqa: PTH118
        stored_base = _normalize_path(base)
        spec = super().find_spec(fullname, target)
        if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
            return spec
        for suffix in ("/__init__.py", ".py"):
            if stored_base + suffix in sources.files:
                return util.spec_from_file_location(fullname, base + suffix)
        if spec is None and stored_base in sources.directories:
            spec = machinery.ModuleSpec(fullname, None)
            spec.submodule_search_locations = [base]
        elif spec and isinstance(spec.loader, machinery.SourceFileLoader):
            path = stored_base if spec.submodule_search_locations else f"{stored_base}.py"
            return None if self._hooks.is_added_after_launch(path) else spec
        return spec
