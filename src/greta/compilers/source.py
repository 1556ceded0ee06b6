"""The text of a user's kernel."""

import re
from pathlib import Path
from typing import NamedTuple

from greta.compilers import cache as disk

# C's `#include "file"`, and Slang's `import module;`.
_INCLUDED = re.compile(rb'^\s*(?:#\s*include|__include|import)\s*[<"]?([^\s">;]+)', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


class Source(NamedTuple):
    text: str
    name: str  # for messages
    folder: Path | None = None  # where its includes are looked up

    def code(self) -> str:
        """The text without its comments."""
        return _COMMENT.sub(" ", self.text)

    def digest(self) -> str:
        """A hash of the text and of the files that it includes from `folder`, transitively."""
        texts, seen = [(self.text.encode(errors="replace"), self.folder)], set()
        for text, folder in texts:
            for name in (name.decode(errors="replace") for name in _INCLUDED.findall(text)):
                module = f"{name.replace('.', '/')}.slang"
                for place in filter(None, (folder, self.folder)):
                    for path in (place / n for n in (name, module, module.replace("_", "-"))):
                        if path.is_file() and path.resolve() not in seen:
                            seen.add(path.resolve())
                            texts.append((path.read_bytes(), path.parent))
        return disk.key(*(text for text, _ in texts))
