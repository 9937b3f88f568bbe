"""Why a request to the Hub failed, in the server's own words."""

import re
from typing import Any, NamedTuple

from nanotrain.common import console

_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{8,}|(?<=Bearer )\S+|(?<=\?)\S+=\S+")  # tokens, and signatures in addresses
_ABOUT_A_LIMIT = re.compile(r"quota|limit|storage|billing|payment", re.IGNORECASE)
_ABOUT_ACCESS = re.compile(r"token|permission|rights|credential|authori[sz]|authentic|^forbidden\W*$", re.IGNORECASE)


class Failure(NamedTuple):
    status: int | None  # None where no answer with an error status came
    name: str  # such as "HTTP 403", or else the kind of error
    reason: str
    file: str = ""  # that was asked for

    @property
    def quoted(self) -> str:
        """A sentence to follow another, or nothing."""
        return f' The reason given: "{self.reason}".' if self.reason else ""

    @property
    def blames_token(self) -> bool:
        """A 403 also answers a full quota, a blocked region or an organization's policy."""
        if self.status == 403 and self.reason:
            return bool(_ABOUT_ACCESS.search(self.reason)) and not _ABOUT_A_LIMIT.search(self.reason)
        return self.status in (401, 403)

    @property
    def is_passing(self) -> bool:
        return self.status == 429 or (self.status or 0) >= 500

    @property
    def cure(self) -> str:
        """For a failure that is neither the token's nor the connection's."""
        if self.is_passing:
            return "Wait, and run the command again"
        if _ABOUT_A_LIMIT.search(self.reason):
            return "Bring the account within that limit, or have it raised"
        return "Put that right, and run the command again"


def _cleaned(text: str) -> str:
    return console.printable(" ".join(_SECRETS.sub("...", text).split()))[:500]


def failure_of(error: BaseException) -> Failure:
    while getattr(error, "response", None) is None and error.__cause__:  # the client wraps what the server said
        if type(error).__module__.startswith("httpx"):
            break
        error = error.__cause__
    response: Any = getattr(error, "response", None)
    if status := getattr(response, "status_code", None):
        file = re.search(r"/resolve/[^/]+/([^?]+)", str(response.url))
        reason = _cleaned(getattr(error, "server_message", None) or "")
        return Failure(status, f"HTTP {status}", reason, file[1] if file else "")
    # The storage for large files refuses inside a successful answer, which the client raises as a plain error.
    has_reason = isinstance(error, ValueError | RuntimeError) or "HTTP status" in str(error)
    return Failure(None, type(error).__name__, _cleaned(str(error)) if has_reason else "")
