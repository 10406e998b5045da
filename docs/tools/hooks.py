"""MkDocs hooks. The site has the repository's layout, so one relative link works in both."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import keys
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
_LINK = re.compile(r"\]\(([^)\s]+)\)")


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["toc"]["slugify"] = _anchor


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Move the pages under docs/, and add the README, the keys and every file that a page links to."""
    ours = [file for file in files if file.src_dir == config.docs_dir]
    site = Files([file for file in files if file not in ours])
    site.append(File.generated(config, "docs/keys.md", content=keys.page()))
    waiting = ["README.md", *(f"docs/{file.src_uri}" for file in ours if file.inclusion.is_included())]
    while waiting:
        path = waiting.pop()
        # MkDocs reports the link to a file that is left out here.
        if path in site.src_uris or path.startswith("../") or not (ROOT / path).is_file():
            continue
        file = File(path, str(ROOT), config.site_dir, config.use_directory_urls)
        site.append(file)
        if file.is_documentation_page():
            waiting += _linked_from(file)
    return site


def _linked_from(page: File) -> list[str]:
    links = map(urlsplit, _LINK.findall(page.content_string))
    paths = [unquote(link.path) for link in links if not link.scheme and not link.path.startswith("/")]
    return [posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), path)) for path in paths]


def _anchor(heading: str, separator: str) -> str:
    """The anchor that a repository's web view gives the heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", separator)
