"""The keys, region and endpoint of an AWS profile. obstore reads only variables, so boto3 reads the profile."""

import os
import threading
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from sharder.remote.failures import Failure, classify

if TYPE_CHECKING:
    from obstore.store import S3Credential

_LONGEST_LIFE_SECONDS = 24 * 3600


def is_used() -> bool:
    """Return whether the keys must come from a profile, because no variable gives them."""
    if os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"):
        return False
    variables = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    paths = (Path(os.environ.get(variable, usual)).expanduser() for variable, usual in variables.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(path.is_file() for path in paths)


class AwsProfile:
    """The profile that AWS_PROFILE names, or the default profile."""

    def __init__(self) -> None:
        import boto3

        # boto3 itself reads only AWS_DEFAULT_REGION.
        self._session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        self._credentials = self._session.get_credentials()
        if self._credentials is None:
            raise LookupError("The profile has no keys.")
        self._lock = threading.Lock()
        self.name: str = self._session.profile_name
        self.renewal_failure: Failure | None = None  # the latest, which obstore passes on only as text
        self.region: str | None = self._session.region_name

    def own_endpoint(self) -> str | None:
        """Return the profile's endpoint, unless that is Amazon's."""
        endpoint: str = self._session.client("s3").meta.endpoint_url
        return None if "amazonaws.com" in endpoint else endpoint

    def keys(self) -> "S3Credential":
        """Return valid keys and the time at which they expire. obstore asks again five minutes before that time."""
        with self._lock:
            try:
                keys, expires_at = self._credentials.get_frozen_credentials(), None
            except Exception as error:  # botocore's errors share no base class
                self.renewal_failure = classify(error)
                raise
            # botocore keeps the expiry private, but it tells whether the keys expire within a given time.
            if expires_within := getattr(self._credentials, "refresh_needed", None):
                seconds = bisect_left(range(_LONGEST_LIFE_SECONDS), True, key=expires_within) - 1
                expires_at = datetime.now(UTC) + timedelta(seconds=seconds)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expires_at,
        }
