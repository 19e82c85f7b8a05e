"""Engines and sandboxes as leases, and as the resources that clients read."""

import re
import secrets
from datetime import UTC, datetime
from typing import Any

from kernelexec.servers.http.leases import Lease, Leases
from kernelexec.servers.http.refusals import Refusal

ENGINE = "vertex-engine"
SANDBOX = "vertex-sandbox"
MAX_PAGE_SIZE = 100

# Every operation is done before it is returned, so its id need only say what it did.
CREATION = "1"
DELETION = "2"

Resource = dict[str, Any]

_FILTER = re.compile(r'(?:display_name|displayName)\s*=\s*(?:"([^"]*)"|([^\s"]+))')


def new_lease(kind: str, scope: str, collection: str, fields: Resource) -> Lease:
    lease_id = str(10**18 + secrets.randbelow(8 * 10**18))  # ADK needs digits, and Google's ids are int64.
    return Lease(kind=kind, id=lease_id, scope=scope, details={"name": f"{collection}/{lease_id}", "fields": fields})


def find(leases: Leases, kind: str, scope: str, name: str) -> Lease:
    lease = leases.get(kind, name.rpartition("/")[2])
    if lease is None or lease.scope != scope or lease.details["name"] != name:
        raise Refusal(404, f"{name[:300]} was not found. It may have expired or been deleted.")
    return lease


def members(leases: Leases, kind: str, scope: str, collection: str) -> list[Lease]:
    return [lease for lease in leases.of(scope, kind) if lease.details["name"] == f"{collection}/{lease.id}"]


def describe(lease: Lease) -> Resource:
    created = _timestamp(lease.created)
    resource = {"name": lease.details["name"], "createTime": created, "updateTime": created, **lease.details["fields"]}
    if lease.expires is not None:
        resource |= {"state": "STATE_RUNNING", "expireTime": _timestamp(lease.expires)}
    return resource


def creation(lease: Lease) -> Resource:
    return {"name": f"{lease.details['name']}/operations/{CREATION}", "done": True, "response": describe(lease)}


def deletion(name: str) -> Resource:
    return {"name": f"{name}/operations/{DELETION}", "done": True}


def page(key: str, leases: list[Lease], size: int, token: str, condition: str) -> Resource:
    """Returns one page of a list.

    A token names the last resource that was seen, so deleting meanwhile skips nothing.
    """
    if condition.strip():
        if not (wanted := _FILTER.fullmatch(condition.strip())):
            raise Refusal(400, 'The only filter that this server has is display_name="NAME".')
        leases = [each for each in leases if each.details["fields"].get("displayName", "") == (wanted[1] or wanted[2])]
    if token and not re.fullmatch(r"[0-9]{20}-[0-9]+", token):
        raise Refusal(400, "The pageToken is not one that this server gave.")
    remaining = sorted((lease for lease in leases if _position(lease) > token), key=_position)
    shown = remaining[: min(size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)]
    following = {"nextPageToken": _position(shown[-1])} if len(remaining) > len(shown) else {}
    return {key: [describe(lease) for lease in shown], **following}


def _position(lease: Lease) -> str:
    return f"{int(lease.created * 1e6):020}-{lease.id}"


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
