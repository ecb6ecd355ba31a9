"""The Hub's refusals that waiting cannot mend, as messages that say what to do."""

from requests import Response

from sharder.errors import SharderError
from sharder.terminal import excerpt

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"


class MissingError(SharderError):
    """The repository has no such file or folder."""


def explain(response: Response, subject: str, endpoint: str, has_token: bool, other_hub: str | None) -> SharderError:
    """Each message begins with `subject`, which may have a capital.

    `other_hub` is the host, if a mirror has redirected to another Hub, and so the token was not sent.
    """
    status, code = response.status_code, response.headers.get("X-Error-Code")
    message = response.headers.get("X-Error-Message")
    said = f' The Hub says: "{excerpt(message)}"' if message else ""
    if status == 404 and code in (None, "EntryNotFound"):
        return MissingError(f"{subject} was not found at {endpoint}. Check the name.{said}")
    return SharderError(_cause_and_advice(status, code, subject, endpoint, has_token, other_hub) + said)


def _cause_and_advice(
    status: int, code: str | None, subject: str, endpoint: str, has_token: bool, other_hub: str | None
) -> str:
    is_about_access = status == 401 or code in ("GatedRepo", "RepoNotFound")
    if other_hub and has_token and is_about_access:
        return (
            f"{subject} was refused: {endpoint} redirected to {other_hub}. Your token goes to HF_ENDPOINT "
            f"alone, so the redirect dropped it. If you trust {other_hub}, make that the HF_ENDPOINT."
        )
    if code == "GatedRepo":
        return f"{subject} is gated. Accept its terms on its page at {endpoint}. {LOG_IN}."
    if code == "RevisionNotFound":
        return f"{subject} has no such revision. Check --revision, or what follows the @, against its branches."
    if code == "RepoNotFound" or (status == 401 and not has_token):
        return (
            f"{subject} was not found at {endpoint}, or is private. Check the name. "
            f"If it is private: {LOG_IN} to a token that can read it."
        )
    if status == 401:
        return f"{subject} cannot be read: the Hub refused your token. {LOG_IN} to a valid one, or unset it."
    if status == 402:
        return f"{subject} cannot be read: the Hub will send no more (402). Run the same command again once it will."
    if status == 403:
        return f"{subject} cannot be read: the Hub refused it (403). Look at its page, and at what your token may read."
    return f"{subject} cannot be read: {endpoint} answered {status}. Check HF_ENDPOINT, and try again."
