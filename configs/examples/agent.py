"""An agent on OpenAI's client: the usual tool loop, in which only the address and the key come from chatflow."""

import json
import operator
import re

import openai

from chatflow import losses, ops

MAX_TURNS = 3
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALCULATE = {
    "name": "calculate",
    "description": "Works out arithmetic.",
    "parameters": {
        "type": "object",
        "properties": {"expression": {"type": "string", "description": "Two whole numbers, with + - or * between."}},
        "required": ["expression"],
    },
}


def result_of(name, arguments):
    """Runs a tool call. The model's text is matched and never run."""
    parts = re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", str(json.loads(arguments).get("expression")))
    if name != "calculate" or not parts:
        return "Error: call calculate with an expression such as 12 * 34."
    return str(OPERATORS[parts[2]](int(parts[1]), int(parts[3])))


def example(call_id, expression):
    """A model this small hardly calls a tool unless it has seen that done."""
    function = {"name": "calculate", "arguments": json.dumps({"expression": expression})}
    result = result_of(**function)
    return [
        {"role": "user", "content": f"What is {expression}?"},
        {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


async def agent(row, endpoint):
    """Returns 1 if the last number in the model's answer is right, and otherwise 0."""
    messages = [*example("a", "512 * 34"), *example("b", "7305 - 1486"), {"role": "user", "content": row["prompt"]}]
    tools = [{"type": "function", "function": CALCULATE}]
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(model="policy", messages=messages, tools=tools)
            message = completion.choices[0].message
            if not message.tool_calls:
                numbers = re.findall(r"-?\d+(?:\.\d+)?", message.content.replace(",", ""))
                return float(bool(numbers) and float(numbers[-1]) == row["answer"])
            messages.append(message)
            for call in message.tool_calls:
                result = result_of(call.function.name, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0


def compute_flow(models, batch, *, samples_per_prompt: int = 8):
    seqs = models.actor.generate(batch, n=samples_per_prompt, agent=agent)
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
    return {"reward": seqs.env_reward}
