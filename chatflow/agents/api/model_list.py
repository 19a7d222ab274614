"""The model list, which clients probe. Every name stands for the policy."""

from chatflow.agents.api.exchange import MODEL
from chatflow.agents.api.fields import Json


def model(name: str, anthropic: bool) -> Json:
    if not anthropic:
        return {"id": name, "object": "model", "created": 0, "owned_by": "chatflow"}
    created = "1970-01-01T00:00:00Z"
    return {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}


def models(anthropic: bool) -> Json:
    page = {"has_more": False, "first_id": MODEL, "last_id": MODEL} if anthropic else {"object": "list"}
    return {"data": [model(MODEL, anthropic)], **page}
