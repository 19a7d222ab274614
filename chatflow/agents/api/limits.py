"""The limits on one request to the endpoint."""

MAX_BODY_BYTES = 64 * 2**20
MAX_NESTING = 64  # arrays and objects inside one another, in a body or in a tool call's arguments
MAX_VALUES = 1_000_000  # JSON values in a body
MAX_MESSAGES = 10_000  # with the items that `previous_response_id` brings
MAX_IMAGES = 1_000  # with those of the items that `previous_response_id` brings
MAX_TOOLS = 1_000
MAX_CHOICES = 128  # `n`
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1_000  # characters
