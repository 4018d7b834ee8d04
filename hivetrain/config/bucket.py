"""Where a peer stores objects, and whose it reads. docs/strategies.md is the guide."""

import os
import re
from typing import Any, Self
from urllib.parse import unquote

from pydantic import Field, field_validator, model_validator

from hivetrain.config.base import Settings

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+]+)://(?P<rest>.*)", re.DOTALL)
_WEB = ("http://", "https://")
_R2 = "write s3://BUCKET/PREFIX and, for R2 or another provider, set AWS_ENDPOINT_URL to its endpoint"


class BucketSettings(Settings):
    bucket: str | None = Field(
        default=None, description="Send parts as objects through this: s3://BUCKET/PREFIX, a folder or an fsspec URL."
    )
    bucket_links: str = Field(
        default="presigned", description="How others read the bucket: presigned, none, or its public https:// URL."
    )
    read_buckets: list[str] | None = Field(
        default=None, description="Others' buckets to read with this peer's credentials, and private hosts of links."
    )
    max_history: int = Field(
        default=100, ge=0, le=10**6, description="Steps that a leader keeps in its bucket, from which peers catch up."
    )

    @field_validator("bucket", mode="before")
    @classmethod
    def _read_bucket(cls, value: Any) -> str | None:
        if value is not None and is_web(value := read_location(value)):
            raise ValueError(f"a web address cannot be written to; {_R2}")
        return value

    @field_validator("bucket_links")
    @classmethod
    def _read_links(cls, value: str) -> str:
        if (word := value.strip().lower()) in ("presigned", "none"):
            return word
        if not is_web(url := read_location(value)):
            raise ValueError("give presigned, none, or the https:// URL at which anyone can read the bucket's prefix")
        return url

    @field_validator("read_buckets", mode="before")
    @classmethod
    def _read_read_buckets(cls, value: Any) -> list[str] | None:
        if value is None:
            return None
        items = value if isinstance(value, list | tuple) else [value]
        pieces = (piece for item in items for piece in (item.split(",") if isinstance(item, str) else [item]))
        return [read_location(piece) for piece in pieces]

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        if self.bucket is None and is_web(self.bucket_links):
            raise ValueError("bucket_links is the public URL of no bucket; give bucket too, or leave it out")
        return self


def is_web(location: str) -> bool:
    return location.startswith(_WEB)


def is_folder(location: str) -> bool:
    return location.startswith("/")


def read_location(value: Any) -> str:
    """A URL without its last slash, or a folder's absolute path. No error quotes it, since it may hold a secret."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("give a URL such as s3://BUCKET/PREFIX, or a folder")
    text = os.fsdecode(value).strip().strip("'\"")
    if not text or not text.isprintable():
        raise ValueError("it is empty, or has a control character; give s3://BUCKET/PREFIX, or a folder")
    if (url := _URL.fullmatch(text)) is None:
        if re.match(r"(s3a?|r2|gs|https?):|arn:aws", text, re.IGNORECASE) or "://" in text:
            raise ValueError("that is not a plain URL; write it as s3://BUCKET/PREFIX")
        return os.path.abspath(os.path.expanduser(text))
    scheme, rest = url["scheme"].lower(), url["rest"].rstrip("/")
    if scheme == "file":
        return os.path.abspath(os.path.expanduser(unquote(url["rest"])))
    if scheme == "r2":
        raise ValueError(_R2)
    if re.match(r"[^/]*:.*@", rest) or "?" in rest:
        raise ValueError(
            "other peers see this URL, so it may hold no password or query; "
            "put credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in ~/.aws"
        )
    if not is_plain_path(rest):
        raise ValueError("the URL has no bucket's name, or has a wildcard, `..` or `//`; write s3://BUCKET/PREFIX")
    return f"{'s3' if scheme == 's3a' else scheme}://{rest}"


def is_plain_path(path: str) -> bool:
    """Whether a store takes it as it stands, so that it cannot lead out of what it is joined to."""
    return not re.search(r"[*?\[\\#%]|::", path) and not {"", ".", ".."} & set(path.split("/"))
