"""MkDocs hooks that bring files from outside docs/ into the site, so that a link works both there and on GitHub.

The README becomes the front page. Any other file or folder that a page links to becomes a page under source/.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

# Code is matched first, so that what looks like a link inside it is left alone.
LINK = re.compile(r"(?s:(`+).*?\1)|(?<=\]\()(?P<path>(?![a-z]+:|/)[^)#\s]+)")
HIGHLIGHTED = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".cfg")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README and each linked file, and point the links of every page at them."""
    docs = Path(config.docs_dir).resolve()
    root = docs.parent
    origins = {file.src_uri: docs / file.src_uri for file in files.documentation_pages()}
    origins["index.md"] = root / "README.md"
    pending = list(origins)

    def relinked(link: re.Match[str], page: str) -> str:
        if not link["path"]:
            return link[0]
        origin = origins[page]
        target = ((origin if origin.is_dir() else origin.parent) / link["path"]).resolve()
        if not target.exists() or not target.is_relative_to(root):
            return link[0]  # MkDocs reports it.
        if target.is_relative_to(docs):
            uri = target.relative_to(docs).as_posix()
        else:
            uri = "index.md" if target == origins["index.md"] else f"source/{target.relative_to(root).as_posix()}.md"
            if uri not in origins:
                origins[uri] = target
                pending.append(uri)
        return Path(os.path.relpath(uri, Path(page).parent)).as_posix()

    while pending:
        page = pending.pop()
        if page.startswith("source/"):
            text = source_page(origins[page], root)
        else:
            text = origins[page].read_text(encoding="utf-8")
        if original := files.get_file_from_path(page):
            files.remove(original)
        files.append(File.generated(config, page, content=LINK.sub(lambda link, at=page: relinked(link, at), text)))
    return files


def source_page(path: Path, root: Path) -> str:
    """A page that lists a folder or shows a file."""
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "__pycache__")))
        body = "\n".join(f"- [`{name}`]({name})" for name in names)
    else:
        text = path.read_text(encoding="utf-8", errors="replace")
        fence = "```" + max(re.findall("`+", text), key=len, default="")
        body = f"{fence}{path.suffix[1:] if path.suffix in HIGHLIGHTED else 'text'}\n{text.rstrip()}\n{fence}"
    return f"---\nsearch:\n  exclude: true\n---\n\n# `{path.relative_to(root).as_posix()}`\n\n{body}\n"
