"""Finds the class of a model's role."""

from chatflow.config.schema import ModelConfig
from chatflow.config.source import load_object
from chatflow.flow.role import Role
from chatflow.records.errors import Refused, suggest
from chatflow.roles.critic import Critic
from chatflow.roles.policy import Policy
from chatflow.roles.reward import Reward

BUILT_IN: dict[str, type[Role]] = {"policy": Policy, "critic": Critic, "reward": Reward}


def role_class(name: str, config: ModelConfig) -> type[Role]:
    key = f"models.{name}.role"
    if config.role in BUILT_IN:
        return BUILT_IN[config.role]
    if ":" not in config.role:
        raise Refused(f'{key}: unknown role "{config.role}"; {suggest(config.role, BUILT_IN)} (or FILE.py:CLASS)')
    role = load_object(config.role, key)
    if not (isinstance(role, type) and issubclass(role, Role)):
        raise Refused(f"{key}: {config.role} is not a role; derive the class from chatflow.Role")
    if role.__init__ is not Role.__init__:
        raise Refused(f"{key}: {role.__name__} defines __init__; move that code to setup(self)")
    saves = role.state_dict is not Role.state_dict
    if saves != (role.load_state_dict is not Role.load_state_dict):
        raise Refused(f"{key}: a resume needs both state_dict and load_state_dict; give {role.__name__} the other")
    specs = [getattr(getattr(role, name), "method_spec", None) for name in dir(role)]
    if saves and not any(spec and spec.writes for spec in specs):
        raise Refused(f"{key}: {role.__name__} has state; mark the methods that change it @cf.method(writes=True)")
    return role
