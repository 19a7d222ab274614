"""One tool loop, written for each real client. Only the address and the key say that the model is not hosted.

Each loop takes an endpoint and whether to stream, and returns the model's last text.
"""

import json
from functools import partial

SYSTEM, QUESTION = "Use the tools.", "What is 2 + 3?"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
FUNCTION = {"name": "add", "description": "Adds two numbers.", "parameters": SCHEMA}
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return str(a + b)


def openai_client(endpoint):
    import openai

    return openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)


def anthropic_client(endpoint):
    import anthropic

    return anthropic.AsyncAnthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key)


async def openai_chat(endpoint, stream):
    messages = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    tool = {"type": "function", "function": FUNCTION | {"strict": True}}
    request = {"model": "gpt-4o", "messages": messages, "tools": [tool]}
    async with openai_client(endpoint) as client:
        while True:
            if stream:
                async with client.chat.completions.stream(**request) as events:
                    completion = await events.get_final_completion()
            else:
                completion = await client.chat.completions.create(**request)
            messages.append(message := completion.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = add(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def openai_responses(endpoint, stream, stored=False):
    items = [{"role": "user", "content": QUESTION}]
    request = {"model": "gpt-5", "instructions": SYSTEM, "tools": [{"type": "function", **FUNCTION}], "store": stored}
    async with openai_client(endpoint) as client:
        while True:
            if stream:
                async with client.responses.stream(input=items, **request) as events:
                    response = await events.get_final_response()
            else:
                response = await client.responses.create(input=items, **request)
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            if stored:
                request["previous_response_id"] = response.id
            items = [] if stored else [*items, *response.output]
            for call in calls:
                result = add(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


async def anthropic_messages(endpoint, stream):
    messages = [{"role": "user", "content": QUESTION}]
    tool = {"name": "add", "description": FUNCTION["description"], "input_schema": SCHEMA}
    request = {"model": "claude", "max_tokens": 1000, "system": SYSTEM, "messages": messages, "tools": [tool]}
    async with anthropic_client(endpoint) as client:
        while True:
            if stream:
                async with client.messages.stream(**request) as events:
                    message = await events.get_final_message()
            else:
                message = await client.messages.create(**request)
            if message.stop_reason != "tool_use":
                return message.content[-1].text
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": add(**call.input)} for call in calls]
            messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


async def agents_sdk(endpoint, stream, model_class):
    import agents

    agents.set_tracing_disabled(True)
    async with openai_client(endpoint) as client:
        model = getattr(agents, model_class)("gpt-5", client)
        agent = agents.Agent("adder", instructions=SYSTEM, tools=[agents.function_tool(add)], model=model)
        if not stream:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def langgraph(endpoint, stream, responses=False):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    address = {"base_url": endpoint.base_url, "api_key": endpoint.api_key}
    model = ChatOpenAI(model="gpt-4o", streaming=stream, use_responses_api=responses, **address).bind_tools([add])

    async def call_model(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node("model", call_model).add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    state = await graph.compile().ainvoke({"messages": [("system", SYSTEM), ("user", QUESTION)]})
    return str(state["messages"][-1].text)


async def pydantic_ai(endpoint, stream, model_class):
    from pydantic_ai import Agent
    from pydantic_ai.models import anthropic, openai
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if model_class == "AnthropicModel":
        client = anthropic_client(endpoint)
        model = anthropic.AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(anthropic_client=client))
    else:
        client = openai_client(endpoint)
        model = getattr(openai, model_class)("gpt-6", provider=OpenAIProvider(openai_client=client))

    async def watch(context, events):
        async for _ in events:
            pass

    async with client:
        agent = Agent(model, instructions=SYSTEM, tools=[add])
        return (await agent.run(QUESTION, event_stream_handler=watch if stream else None)).output


LOOPS = {
    "openai-chat": (openai_chat, "openai"),
    "openai-responses": (openai_responses, "openai"),
    "openai-stored-responses": (partial(openai_responses, stored=True), "openai"),
    "anthropic": (anthropic_messages, "anthropic"),
    "agents-sdk-chat": (partial(agents_sdk, model_class="OpenAIChatCompletionsModel"), "agents"),
    "agents-sdk-responses": (partial(agents_sdk, model_class="OpenAIResponsesModel"), "agents"),
    "langgraph-chat": (langgraph, "langgraph"),
    "langgraph-responses": (partial(langgraph, responses=True), "langgraph"),
    "pydantic-ai-chat": (partial(pydantic_ai, model_class="OpenAIChatModel"), "pydantic_ai"),
    "pydantic-ai-responses": (partial(pydantic_ai, model_class="OpenAIResponsesModel"), "pydantic_ai"),
    "pydantic-ai-anthropic": (partial(pydantic_ai, model_class="AnthropicModel"), "pydantic_ai"),
}
"""Each loop, and the module that it needs."""
