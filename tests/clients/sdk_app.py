"""Two turns with a tool through one SDK: sdk_app.py SDK URL MODEL. It prints what it saw."""

import asyncio
import json
import sys

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
CITY = {"type": "string", "enum": ["Paris"]}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
SCHEMA["additionalProperties"] = False
NAMED = {"name": "get_weather", "description": "Gives the weather"}
CHAT_TOOLS = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]
asked = []


def get_weather(city: str) -> str:
    """Gives the weather."""
    asked.append(city)
    return "The weather in Paris is foggy."


def openai_chat(url, model):
    import openai

    def turn(**fields):
        fields |= {"model": model, "messages": messages, "tools": CHAT_TOOLS, "temperature": 0}
        with client.chat.completions.stream(**fields, max_tokens=60) as stream:
            return stream.get_final_completion().choices[0].message

    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="key"), [QUESTION]
    said = turn(tool_choice="required", parallel_tool_calls=False)
    result = get_weather(**json.loads(said.tool_calls[0].function.arguments))
    messages += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": result}]
    return turn().content


def openai_responses(url, model):
    import openai

    def turn(**fields):
        fields |= {"model": model, "tools": [{"type": "function", "parameters": SCHEMA} | NAMED]}
        with client.responses.stream(**fields, temperature=0, max_output_tokens=60) as stream:
            return stream.get_final_response()

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
    first = turn(input=[QUESTION], tool_choice={"type": "function", "name": NAMED["name"]})
    (call,) = first.output
    result = {"call_id": call.call_id, "output": get_weather(**json.loads(call.arguments))}
    items = [{"type": "function_call_output", **result}]
    return turn(input=items, previous_response_id=first.id).output_text


def anthropic_messages(url, model):
    import anthropic

    def turn(**fields):
        with client.messages.stream(
            **usual, **fields, max_tokens=60, extra_body={"temperature": 0}
        ) as stream:
            return stream.get_final_message()

    client, messages = anthropic.Anthropic(base_url=url, api_key="key"), [QUESTION]
    usual = {"model": model, "messages": messages, "tools": [NAMED | {"input_schema": SCHEMA}]}
    (call,) = (first := turn(tool_choice={"type": "tool", "name": NAMED["name"]})).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    usage = (second := turn()).usage
    num_tokens = usage.input_tokens + usage.cache_read_input_tokens
    assert client.messages.count_tokens(**usual).input_tokens == num_tokens
    return second.content[0].text


def agents_sdk(url, model):
    import agents
    import openai

    async def run():
        settings = agents.ModelSettings(temperature=0, max_tokens=60, tool_choice=NAMED["name"])
        tools = [agents.function_tool(get_weather)]
        agent = agents.Agent(name="Forecaster", model=served, model_settings=settings, tools=tools)
        result = agents.Runner.run_streamed(agent, QUESTION["content"])
        async for _ in result.stream_events():
            pass
        return result.final_output

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key")
    served = agents.OpenAIResponsesModel(model, client)
    return asyncio.run(run())


def lite_llm(url, model, provider="openai"):
    import litellm

    def turn(**fields):
        base = f"{url}/v1" if provider == "openai" else url
        fields |= {"api_base": base, "api_key": "key", "temperature": 0, "max_tokens": 60}
        reply = litellm.completion(f"{provider}/{model}", messages, tools=CHAT_TOOLS, **fields)
        return reply.choices[0].message

    messages = [QUESTION]
    said = turn(tool_choice={"type": "function", "function": {"name": NAMED["name"]}})
    result = get_weather(**json.loads(said.tool_calls[0].function.arguments))
    messages += [
        said.model_dump(),
        {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": result},
    ]
    return turn().content


def lite_llm_messages(url, model):
    return lite_llm(url, model, "anthropic")


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"asked": asked, "answer": answer}))
