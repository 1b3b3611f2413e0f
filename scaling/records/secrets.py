"""Keys, which never enter a record, even from a variable that is allowed."""

import os
import re

_SECRET = re.compile(
    r"TOKEN|SECRET|PASSW|PASSPHRASE|(?<![A-Z])(PASS|PWD)\b|_PWD|CREDENTIAL|PRIVATE|AUTH|JWT"
    r"|SIGNATURE|COOKIE|(?<!_P)KEY"  # a PKEY is a partition
)
# Looking for a value in other text needs a surer sign: TOKENIZER_PATH holds no key.
_SURELY = re.compile(r".*(TOKEN|SECRET|PASSWORD|PASSWD|JWT|_KEY|APIKEY)")
_SHORTEST_KEY = 8
_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")


def looks_secret(name: str) -> bool:
    return bool(_SECRET.search(name.upper()))


def keys_in(text: str) -> list[str]:
    """The variables of this process whose keys stand in `text`."""
    return [
        name
        for name, value in os.environ.items()
        if _SURELY.fullmatch(name.upper()) and len(value) >= _SHORTEST_KEY and value in text
    ]


def withheld(text: str) -> str:
    """Text that is to be kept, without this process's keys or the login of a URL."""
    for name in keys_in(text):
        text = text.replace(os.environ[name], f"<{name}>")
    return _LOGIN.sub("<login>", text)
