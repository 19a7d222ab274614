"""A tool and an environment: the model hands its arithmetic to a calculator, and then states the answer."""

import ast
import operator
import re

import chatflow as cf
from chatflow import losses, ops

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> float:
    """Works out arithmetic.

    Args:
        expression: Numbers, + - * / and brackets.
    """
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def value_of(node):
    """The model's text is parsed and never run. There is no `**`, because 9**9**9 would not end."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(left), value_of(right))
    raise ValueError("use only numbers, + - * / and brackets")


def example(expression):
    result = calculate(expression)
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    return [
        {"role": "user", "content": f"What is {expression}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": str(result)},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


class Calculator(cf.Env):
    tools = (calculate,)

    def start(self, row):
        """A model this small hardly calls a tool unless it has seen that done."""
        self.answer = row["answer"]
        return [*example("512 * 34"), *example("7305 - 1486"), {"role": "user", "content": row["prompt"]}]

    def step(self, text):
        """A turn without a call is the answer, and its last number counts."""
        numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
        return None, bool(numbers) and float(numbers[-1]) == self.answer


def compute_flow(models, batch, *, samples_per_prompt: int = 8):
    seqs = models.actor.generate(batch, n=samples_per_prompt, env=Calculator)
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
    return {"reward": seqs.env_reward}
