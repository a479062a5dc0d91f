"""Lets MkDocs build the site from pages and docstrings that are written to be read in the repository."""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
ROOT_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+\.\w+(?=[)#])")
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def _place(path: Path) -> str:
    """Where a file of the repository lies in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return ROOT_PAGES.get(path, f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md")


def _page(path: Path) -> tuple[str, list[Path]]:
    """A file as a page of the site, and the files outside `docs` that it links to."""
    text, outside = path.read_text(encoding="utf-8"), []
    if path.suffix != ".md":
        return f"# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:]}\n{text}````\n", outside

    def relink(link: re.Match[str]) -> str:
        target = (path.parent / link[0]).resolve()
        if not target.is_relative_to(DOCS):
            outside.append(target)
        return Path(os.path.relpath(_place(target), Path(_place(path)).parent)).as_posix()

    return RELATIVE_LINK.sub(relink, text), outside


def on_files(files, config):
    """Add the pages in the root of the repository, and each example or script that a page links to."""
    waiting = [*ROOT_PAGES, *(DOCS / file.src_uri for file in files.documentation_pages())]
    while waiting:
        path = waiting.pop()
        text, outside = _page(path)
        if (file := files.get_file_from_path(_place(path))) is None:
            files.append(File.generated(config, _place(path), content=text))
        else:
            file.content_string = text
        waiting += [each for each in outside if files.get_file_from_path(_place(each)) is None]
    return files


class FenceDoctests(griffe.Extension):
    """Markdown would take the `>>>` of a docstring's example for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
