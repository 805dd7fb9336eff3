"""The connection to S3, and its failures as errors that a user can act on."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from pcmil.errors import GET_CLUSTER_EXTRA, StorageError

CONNECTIONS = 32
_ONE_AT_A_TIME = threading.Lock()


class ChangedError(StorageError):
    """A request's condition failed: the object is not as it was last seen."""


def client() -> Any:
    """boto3's, which the usual AWS variables and files configure."""
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _ONE_AT_A_TIME:
        return _client(os.getpid(), settings)


@cache
def _client(_process: int, _settings: object) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=10, max_pool_connections=CONNECTIONS, retries={"mode": "standard"}
    )
    return boto3.Session().client("s3", config=config)


@contextmanager
def requesting(bucket: str, uri: str) -> Iterator[Any]:
    """A missing object is FileNotFoundError. Any other failure is a StorageError.

    A server's own words are left out of the message, since they can quote the credentials.
    """
    try:
        from boto3.exceptions import Boto3Error
        from botocore import exceptions
    except ImportError:
        raise StorageError(f"{uri} needs boto3. {GET_CLUSTER_EXTRA}") from None
    try:
        yield client()
    except exceptions.ClientError as error:
        raise _refusal(error.response, bucket, uri) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise StorageError(
            f"There are no credentials for {uri}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
            "or AWS_PROFILE, or give this machine a role."
        ) from None
    except (exceptions.BotoCoreError, Boto3Error) as error:
        raise StorageError(
            f"{uri} cannot be reached ({type(error).__name__}). Check the network, "
            "AWS_ENDPOINT_URL and AWS_PROFILE, then run this again."
        ) from None


def _refusal(response: dict[str, Any], bucket: str, uri: str) -> Exception:
    code, status = response["Error"].get("Code"), response["ResponseMetadata"]["HTTPStatusCode"]
    # The answer to a HEAD has no body, so it does not say which of the two is missing.
    if code == "NoSuchBucket" or (code == "404" and not _has_bucket(client(), bucket)):
        return StorageError(
            f"{uri}: there is no bucket {bucket}. Create it, or correct its name or "
            "AWS_ENDPOINT_URL."
        )
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object", uri)
    if status in (401, 403):
        return StorageError(
            f"Access to {uri} is denied ({code}). Check this machine's AWS credentials, and that "
            "they may list the bucket, and read, write and delete there."
        )
    if status == 412 or code == "ConditionalRequestConflict":
        return ChangedError(f"{uri} was changed while it was in use. Run this again.")
    return StorageError(f"The server of {uri} answered {status} ({code}). Check it, and try again.")


_buckets_seen: set[tuple[Any, str]] = set()


def _has_bucket(connection: Any, bucket: str) -> bool:
    from botocore.exceptions import ClientError

    if (connection, bucket) not in _buckets_seen:
        try:
            connection.head_bucket(Bucket=bucket)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                return False
        _buckets_seen.add((connection, bucket))
    return True
