"""Finds the prompt, the answers and the tools in a row of TRL, verl, OpenRLHF, ShareGPT, Alpaca or OpenAI."""

from collections.abc import Collection
from typing import Any

from chatflow.data.images import text_of
from chatflow.data.messages import (
    UnreadImage,
    as_answer,
    as_chat,
    assistant,
    first_answer,
    is_chat,
    is_message,
    read_messages,
    user,
)
from chatflow.data.pairs import divided_pair
from chatflow.data.tool_use import is_tool_schema, tool_schemas
from chatflow.data.values import BadRow, DataRow, Messages, Warn, is_blank, is_empty, parsed, shown

PROMPTS = ("prompt", "input", "context_messages")
CONVERSATIONS = ("messages", "conversations")
COMPLETIONS = ("completion", "output", "response")
STARTS = (*PROMPTS, *CONVERSATIONS, "chosen", "text")
CHATS = (*STARTS, *COMPLETIONS, "rejected", "history", "preferred_output", "non_preferred_output")
"""The columns that may hold messages."""
EXTRAS = ("system", "history", "tools", "functions", "chat_template_kwargs", "preferred_output", "non_preferred_output")
"""The further columns that some format reads."""

_ALPACA_STARTS = ("prompt", *CONVERSATIONS, "instruction", "input")


class DualRow(dict[str, Any]):
    """A row that is divided differently for supervised training than for sampling.

    A conversation that ends on the user's turn is one. A model that samples answers that last turn, while supervised
    training learns the assistant's earlier turns.
    """

    example: DataRow
    """The `prompt` and the `completion` for supervised training."""


class RowReader:
    """A reader of one row, which sets the standard columns from those that the row's format uses."""

    def __init__(self, row: DataRow, warn: Warn, quoted: Collection[str]) -> None:
        """`quoted` holds the columns that `data.template` has written into the prompt."""
        self.row, self._warn, self._quoted = row, warn, quoted
        self.used: set[str] = set()
        """The columns whose values are now in the standard columns."""
        self.for_examples: str | None = None
        """A conversation that supervised training reads, and that has more before its answer than the prompt."""
        self.made: DataRow = {}
        """The standard columns."""
        self._whole: Messages | None = None  # the conversation for supervised training, if the row has one
        self._wrap_tools = False

    def read(self) -> DataRow:
        if not is_empty(self.row.get("preferred_output")) and isinstance(parsed(self.row.get("input")), dict):
            self._openai_pair()
        else:
            self._prompt_and_answers()
        self._tools()
        self._variables()
        self.made["prompt"] = self.made.pop("prompt")  # the order of new columns is part of the fingerprint
        row = self.row | self.made
        if example := self._example():
            row = DualRow(row)
            row.example = example
        return row

    def _example(self) -> DataRow | None:
        """The prompt and completion for supervised training, unless they are the row's own."""
        whole, prompt = self._whole, self.made["prompt"]
        if whole is None or (cut := first_answer(whole)) is None:
            return None
        if "chosen" in self.made:  # whose two answers must keep their prompt
            cut = len(prompt)
            if not self._lacks_answer or whole[:cut] != prompt or not whole[cut:]:
                return None
        elif cut == len(prompt) and not self._lacks_answer:
            return None
        return {"prompt": whole[:cut], "completion": whole[cut:]}

    @property
    def _is_chat(self) -> bool:
        return isinstance(self.made["prompt"], list) or self._whole is not None

    @property
    def _lacks_answer(self) -> bool:
        return "completion" not in self.made

    def _prompt_and_answers(self) -> None:
        start, made = self._start(), self.made
        made["prompt"] = ""
        if start == "text":
            made["completion"] = self._content("text")
        elif start in CONVERSATIONS:
            self._conversation(start)
        elif start == "instruction":
            self._alpaca()
        elif start in PROMPTS:
            made["prompt"] = self._content(start)
        if self._lacks_answer:
            self._completion(start)
        if self._has_pair:
            self._pair(self._answer("chosen"), self._answer("rejected"))
        elif start == "chosen":
            raise BadRow('"chosen" has neither "rejected" nor a prompt beside it; add one')
        if start in PROMPTS and self._lacks_answer:
            self._conversation_beside_prompt()

    @property
    def _has_pair(self) -> bool:
        return self._has("chosen") and self._has("rejected")

    def _has(self, name: str) -> bool:
        """A null counts as no column, since Arrow gives every row the columns of all others."""
        return self.row.get(name) is not None

    def _start(self) -> str:
        """The column that shows the row's format."""
        row = self.row
        start = next((name for name in STARTS if not is_blank(row.get(name))), None)
        if start != "prompt" and self._has("instruction"):
            start = next((name for name in _ALPACA_STARTS if not is_blank(row.get(name))), start)
            if start == "instruction" or (start == "input" and not self._has("prompt")):
                return "instruction"
            if start == "text":
                start = None  # which is Alpaca's own rendering of the row
        if self._has("prompt") and start in ("input", "text"):
            start = None  # next to a prompt column these hold other data, so they do not replace an empty prompt
        if start is not None:
            return start
        present = [name for name in ("prompt", "instruction", *STARTS) if name in row]
        if empty := min(present, key=lambda name: row[name] is None, default=None):
            raise BadRow(f'"{empty}" is empty; fill it in or remove the row')
        mappings = [f"messages: {name}" for name, value in row.items() if is_chat(value)]
        mappings += [f"prompt: {name}" for name, value in row.items() if isinstance(value, str | list)]
        raise BadRow(
            f'no "prompt" among the columns {", ".join(row)}; add it, or name its column, as in '
            f"data.columns: {{{mappings[0] if mappings else 'prompt: question'}}}"
        )

    def _content(self, name: str) -> str | Messages:
        self.used.add(name)
        value = self.row.get(name)
        return value if isinstance(value, str) else read_messages(value, name, self._warn)

    def _answer(self, name: str) -> str | Messages:
        """Like `_content`, but also reads the single message of ShareGPT that a table's cell holds as JSON text."""
        answer = self._content(name)
        if self._wrap_tools and isinstance(answer, str) and is_message(found := parsed(answer)) and "value" in found:
            return read_messages(found, name, self._warn) if found.get("from") in ("gpt", "function_call") else answer
        return answer

    def _completion(self, start: str) -> None:
        row, made = self.row, self.made
        name = "completion" if row.get("completion") is not None else None
        if name is None and start != "chosen":
            name = next((n for n in COMPLETIONS[1:] if isinstance(row.get(n), str) or is_chat(row.get(n))), None)
        if name is None:
            return
        made["completion"] = answer = self._answer(name)
        if isinstance(answer, list) and isinstance(made["prompt"], str):
            made["prompt"] = [user(made["prompt"])]
        if self._whole:
            self._whole = [*self._whole, *as_answer(answer)]

    def _conversation(self, column: str) -> None:
        given = self.row[column]
        messages = read_messages(given, column, self._warn)
        self.used.add(column)
        self._wrap_tools = column == "conversations" or _is_sharegpt(parsed(given))
        self._whole = self.made["prompt"] = messages = self._with_system(messages)
        if messages[-1]["role"] != "assistant":
            return
        cut = first_answer(messages)
        if cut is None:
            raise BadRow(f'"{column}" has no message before the assistant\'s; add the prompt')
        if all(message["role"] in ("system", "developer") for message in messages[:cut]):
            # A greeting is trained, but a model that samples is to answer the user.
            roles = [message["role"] for message in messages]
            cut = roles.index("assistant", roles.index("user")) if "user" in roles else cut
        if self._has_pair:
            # The conversation already holds an answer, which the pair's two answers stand in for.
            answers = [as_answer(self._answer(name)) for name in ("chosen", "rejected")]
            cut = len(messages) - next((len(each) for each in answers if messages[1:][-len(each) :] == each), 1)
        self.made |= {"prompt": messages[:cut], "completion": messages[cut:]}

    def _conversation_beside_prompt(self) -> None:
        """Lets supervised training use a conversation whose opening holds the row's prompt, as UltraChat's does."""
        column = next((name for name in CONVERSATIONS if is_chat(self.row.get(name))), None)
        if column is None:
            return
        try:
            messages = read_messages(self.row[column], column, self._warn)
        except UnreadImage:
            raise
        except BadRow:
            return  # the column is reported as unused
        prompt, cut = as_chat(self.made["prompt"]), first_answer(messages)
        if cut and messages[: len(prompt)] == prompt:
            self._whole = messages
            self.used.add(column)
        elif cut and _texts(prompt) <= _texts(messages[:cut]):
            self._whole, self.for_examples = messages, column

    def _with_system(self, messages: Messages) -> Messages:
        """As in LLaMA-Factory, the column `system` counts unless the conversation starts with a system message."""
        system = self.row.get("system")
        if not isinstance(system, str) or is_blank(system) or messages[0]["role"] in ("system", "developer"):
            return messages
        self.used.add("system")
        return [{"role": "system", "content": system}, *messages]

    def _alpaca(self) -> None:
        row, self._wrap_tools = self.row, True
        names = [name for name in ("instruction", "input") if not is_blank(row.get(name))]
        for name in names:
            if not isinstance(row[name], str):
                raise BadRow(f'"{name}" must be text in quotes, but is {shown(row[name])}')
        self.used.update(("instruction", "input"))
        question = user("\n".join(row[name] for name in names))
        self._whole = self.made["prompt"] = self._with_system([*self._history(), question])
        output = row.get("output")
        if output is None or isinstance(output, str) or is_chat(output) or self._has_pair:
            return
        if not (isinstance(output, list) and len(output) == 2 and all(isinstance(text, str) for text in output)):
            raise BadRow(f'"output" must be text in quotes, but is {shown(output)}')
        self.made["chosen"], self.made["rejected"] = output  # LLaMA-Factory's earlier form of a pair
        self.used.add("output")

    def _history(self) -> Messages:
        history = parsed(self.row.get("history"))
        if is_empty(history):
            return []
        self.used.add("history")
        if is_chat(history):
            return read_messages(history, "history", self._warn)
        messages = []
        for turn in history if isinstance(history, list) else [None]:
            if not isinstance(turn, list | tuple) or [type(text) for text in turn] != [str, str]:
                raise BadRow(f'"history" must be a list of [question, answer] pairs, but is {shown(history)}')
            messages += [user(turn[0]), assistant(turn[1])]
        return read_messages(messages, "history", self._warn)

    def _openai_pair(self) -> None:
        request = parsed(self.row["input"])
        self.made["prompt"] = read_messages(request.get("messages"), "input.messages", self._warn)
        self.used.add("input")
        self._pair(self._answer("preferred_output"), self._answer("non_preferred_output"))
        for name in ("tools", "functions"):
            if not is_empty(request.get(name)) and is_empty(self.row.get(name)):
                self.row[name] = request[name]

    def _pair(self, chosen: str | Messages, rejected: str | Messages) -> None:
        given = self.made["prompt"]
        if isinstance(given, list) and isinstance(chosen, str) != isinstance(rejected, str):
            chosen, rejected = as_answer(chosen), as_answer(rejected)
        prompt, chosen, rejected = divided_pair(given, chosen, rejected)
        self.made |= {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        replaced = isinstance(given, str) and isinstance(prompt, list)
        if replaced and not any(given.strip() in text_of(message["content"]) for message in prompt):
            self._warn('the prompt is left out, because "chosen" and "rejected" begin with other messages')

    def _tools(self) -> None:
        # Text has no place for tools, and a template that quotes them has already put them in theirs.
        if not self._is_chat:
            return
        for name in ("tools", "functions"):
            if is_empty(value := self.row.get(name)) or name in self._quoted:
                continue
            tools = tool_schemas(value, name, self._wrap_tools or name == "functions")
            if tools is not None and (name == "tools" or all(map(is_tool_schema, tools))):
                self.made["tools"] = tools
                self.used.add(name)
                if tools:
                    return

    def _variables(self) -> None:
        name = "chat_template_kwargs"
        if name not in self.row:
            return
        variables = None if self.row[name] == "null" or is_blank(self.row[name]) else parsed(self.row[name])
        if not (variables is None or isinstance(variables, dict)):
            raise BadRow(f'"{name}" must be an object such as {{"enable_thinking": false}}, but is {shown(variables)}')
        self.made[name] = variables
        if self._is_chat:
            self.used.add(name)


def _texts(messages: Messages) -> set[str]:
    return {text_of(message["content"]).strip() for message in messages}


def _is_sharegpt(messages: Any) -> bool:
    given = messages if isinstance(messages, list) else [messages]
    return any(
        isinstance(each, dict) and (each.get("from") or each.get("role") in ("function_call", "observation"))
        for each in given
    )
