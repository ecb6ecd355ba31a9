"""Reading HF_ENDPOINT. Any password is taken out of it, so that no address that is printed or logged has one."""

import base64
import os
import re
from urllib.parse import unquote

_WITH_LOGIN = re.compile(r"(?P<scheme>https?://)(?P<login>.*)@(?P<rest>.*)", re.IGNORECASE)


def read_endpoint() -> tuple[str, str | None]:
    """Return HF_ENDPOINT without any password, and the Authorization header for its user and password."""
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if found := _WITH_LOGIN.fullmatch(endpoint):
        return found["scheme"] + found["rest"], f"Basic {base64.b64encode(unquote(found['login']).encode()).decode()}"
    return endpoint, None
