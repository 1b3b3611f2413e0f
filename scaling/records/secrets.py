"""Names whose values never enter a record, even under a prefix that is allowed."""

import re

_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|JWT|(?<!_P)KEY")  # a PKEY is a partition


def looks_secret(name: str) -> bool:
    return bool(_SECRET.search(name.upper()))
