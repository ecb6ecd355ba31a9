"""The stand-in's side of a push by huggingface_hub: making a repository, LFS uploads, and commits."""

import base64
import hashlib
import json
import tempfile
import threading
from pathlib import Path

_MOST_FILES_IN_A_COMMIT = 100


class Written:
    """What has been pushed to one stand-in."""

    def __init__(self):
        self.private = set()
        self.commit_sizes = []
        self.plain_files = set()  # the paths of those that are in git itself, and so are listed without a SHA-256
        self.lock = threading.Lock()
        self._folder = tempfile.TemporaryDirectory()

    def path_of(self, sha256):
        return Path(self._folder.name, sha256)

    def keep(self, data):
        path = self.path_of(hashlib.sha256(data).hexdigest())
        with self.lock:
            if not path.exists():
                path.write_bytes(data)
        return path

    def close(self):
        self._folder.cleanup()


def answer_write(handler):
    """False if the request is none of these."""
    hub, parts = handler.hub, handler.parts
    if parts[0] == "upload":
        if hashlib.sha256(handler.body).hexdigest() != parts[1]:
            handler.answer(400)
        else:
            hub.written.keep(handler.body)
            handler.answer(200)
        return True
    if parts[:2] in (["v1", "xorbs"], ["v1", "shards"]):  # Xet's blocks and their list, which are not kept
        handler.answer(200, {"was_inserted": True, "result": 1})
        return True
    actions = {"create": _create, "validate-yaml": lambda handler: handler.answer(200, {}), "batch": _plan_uploads}
    action = actions.get(parts[-1]) or {"preupload": _sort_files, "commit": _commit}.get(parts[-2])
    if handler.command != "POST" or action is None:
        return False
    if handler.headers.get("Authorization") != f"Bearer {hub.token}":
        handler.refuse(401, None)
    else:
        action(handler)
    return True


def _create(handler):
    hub, asked = handler.hub, json.loads(handler.body)
    repo = f"{asked['organization']}/{asked['name']}"
    attributes = hub.written.keep(b"*.npy filter=lfs\n")
    with hub.written.lock:
        is_new = repo not in hub.heads
        if is_new:
            hub.publish(repo, {".gitattributes": attributes})
            if asked.get("private") or asked.get("visibility") == "private":
                hub.written.private.add(repo)
    handler.answer(200 if is_new else 409, {"url": f"{hub.url}/datasets/{repo}"})


def _sort_files(handler):
    asked = json.loads(handler.body)
    has_gitignore = ".gitignore" in handler.hub.commits[handler.hub.heads["/".join(handler.parts[2:4])]]
    files = [
        {
            "path": file["path"],
            "uploadMode": "lfs" if file["path"].endswith((".npy", ".bin")) else "regular",
            "shouldIgnore": has_gitignore and "gitIgnore" not in asked and file["path"].endswith(".npy"),
        }
        for file in asked["files"]
    ]
    handler.answer(200, {"files": files})


def _plan_uploads(handler):
    hub, objects = handler.hub, json.loads(handler.body)["objects"]
    for each in objects:
        if not hub.written.path_of(each["oid"]).exists():
            each["actions"] = {"upload": {"href": f"{hub.cdn_url}/upload/{each['oid']}?signature=s3cr3t"}}
    handler.answer(200, {"objects": objects})


def _commit(handler):
    hub, repo = handler.hub, "/".join(handler.parts[2:4])
    header, *operations = [json.loads(line)["value"] for line in handler.body.splitlines()]
    added = {}
    for each in operations:
        if "oid" in each:
            added[each["path"]] = hub.written.path_of(each["oid"])
        else:
            added[each["path"]] = hub.written.keep(base64.b64decode(each["content"]))
            hub.written.plain_files.add(added[each["path"]])
    if len(added) > _MOST_FILES_IN_A_COMMIT or not all(path.exists() for path in added.values()):
        return handler.refuse(400, None)
    with hub.written.lock:
        if header.get("parentCommit", hub.heads[repo]) != hub.heads[repo]:
            return handler.refuse(412, None)
        commit = hub.publish(repo, hub.commits[hub.heads[repo]] | added)
        hub.written.commit_sizes.append(len(added))
    url = f"{hub.url}/datasets/{repo}/commit/{commit}"
    return handler.answer(200, {"commitUrl": url, "commitOid": commit})
