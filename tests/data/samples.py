"""Short ways to write the messages and tools of test rows."""


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def result(text, **more):
    return {"role": "tool", "content": text, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(name, **arguments):
    return assistant("", tool_calls=[call(name, arguments)])


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def tool(name, required=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required or properties)}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters}}
