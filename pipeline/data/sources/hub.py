"""Lists a dataset on the Hugging Face hub, with one request for each thousand files."""

import json
import re
from urllib.parse import quote, unquote

from ...errors import TigerError
from ...storage import streams
from .rows import Listing

NAME = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/\w+/\w+|[^/]+))?(/(?P<path>.*))?")
ADDRESS = re.compile(r"/datasets/(?P<repo>[\w.-]+/[\w.-]+)/resolve/(?P<revision>[^/]+)/(?P<path>[^?]+)(\?.*)?")


def parse(source: str) -> tuple[str, str, str] | None:
    """The repository, the revision and the path within it, for `hf://datasets/...` or a file's address on the hub."""
    if source.startswith("hf://"):
        if not (match := NAME.fullmatch(source)):
            raise TigerError(f"{source} is not a dataset's name. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
        return match["repo"], match["revision"] or "main", (match["path"] or "").strip("/")
    if streams.is_web(source) and (match := ADDRESS.fullmatch(source.removeprefix(streams.hub_endpoint()))):
        return match["repo"], unquote(match["revision"]), unquote(match["path"])
    return None


def listing(repo: str, revision: str, folder: str) -> Listing:
    """The files below `folder`, at the revision's commit, so that a push during the job changes nothing."""
    endpoint, prefix = streams.hub_endpoint(), f"{folder}/" if folder else ""
    with streams.request(f"{endpoint}/api/datasets/{repo}/revision/{quote(revision, safe='')}") as response:
        commit = json.load(response)["sha"]
    below = f"{commit}/{quote(folder)}".rstrip("/")
    sizes, ids, page = {}, {}, f"{endpoint}/api/datasets/{repo}/tree/{below}?recursive=true"
    while page:
        with streams.request(page) as response:
            following = re.search(r'<([^>]+)>;\s*rel="next"', response.headers.get("Link", ""))
            for entry in json.load(response):
                if entry["type"] == "file" and "/." not in f"/{(name := entry['path'].removeprefix(prefix))}":
                    sizes[name], ids[name] = entry["size"], entry["oid"]
        page = following[1] if following else ""
    return Listing(f"{endpoint}/datasets/{repo}/resolve/{below}", dict(sorted(sizes.items())), ids=ids)
