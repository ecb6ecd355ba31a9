"""The Hub's refusals that waiting cannot mend, as messages that say what to do."""

from dataclasses import dataclass

from sharder.errors import SharderError
from sharder.terminal import excerpt

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"


class MissingError(SharderError):
    """The repository has no such file or folder."""


@dataclass(frozen=True)
class Refusal:
    """What a refusing response says about its cause."""

    status: int
    code: str | None  # X-Error-Code
    message: str | None  # X-Error-Message
    other_hub: str | None  # the host, if a mirror has redirected to another Hub, and so the token was not sent


def explain(refusal: Refusal, subject: str, endpoint: str, has_token: bool) -> SharderError:
    said = f' The Hub says: "{excerpt(refusal.message)}"' if refusal.message else ""
    if refusal.status == 404 and refusal.code in (None, "EntryNotFound"):
        return MissingError(f"{subject} was not found at {endpoint}. Check the name.{said}")
    return SharderError(_cause_and_advice(refusal, subject, endpoint, has_token) + said)


def _cause_and_advice(refusal: Refusal, subject: str, endpoint: str, has_token: bool) -> str:
    status, code = refusal.status, refusal.code
    is_about_access = status == 401 or code in ("GatedRepo", "RepoNotFound")
    if refusal.other_hub and has_token and is_about_access:
        return (
            f"{endpoint} redirected to {refusal.other_hub}, which refused {subject}. Your token goes to HF_ENDPOINT "
            f"alone, so the redirect dropped it. If you trust {refusal.other_hub}, make that the HF_ENDPOINT."
        )
    if code == "GatedRepo":
        return f"{subject} is gated. Accept its terms on its page at {endpoint}. {LOG_IN}."
    if code == "RevisionNotFound":
        return f"{subject} has no such revision. Check --revision against its branches and commits."
    if code == "RepoNotFound" or (status == 401 and not has_token):
        return (
            f"{subject} was not found at {endpoint}, or is private. Check the name. "
            f"If it is private: {LOG_IN} to a token that can read it."
        )
    if status == 401:
        return f"The Hub refused your token for {subject}. {LOG_IN} to a valid one, or unset it."
    if status == 402:
        return f"The Hub will send no more of {subject} (402). Run the same command again once it allows that."
    if status == 403:
        return f"The Hub refused {subject} (403). Look at its page, and at what your token may read."
    return f"{endpoint} answered {status} for {subject}. Check HF_ENDPOINT, and try again."
