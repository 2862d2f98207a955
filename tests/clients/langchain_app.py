"""An application as LangChain's users write one. It prints what it got."""

import json
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Rome"]
    is_in_europe: bool


@tool
def weather(city: Literal["Paris", "Rome"]) -> str:
    """Gives a city's weather."""
    return f"It is sunny in {city}."


url, name = sys.argv[1:]
model = ChatOpenAI(base_url=url, model=name, api_key="none", temperature=0, max_tokens=100)
results = {}
for method in ("json_schema", "function_calling"):
    structured = model.with_structured_output(Capital, method=method, strict=True)
    results[method] = structured.invoke("What is the capital of France?").model_dump()

question = HumanMessage("What is the weather in Paris?")
caller = model.bind_tools([weather], tool_choice="weather", strict=True)
call, (streamed, *chunks) = caller.invoke([question]), caller.stream([question])
results["calls"] = [one.tool_calls[0]["args"] for one in (call, sum(chunks, streamed))]
history = [question, call, weather.invoke(call.tool_calls[0])]
results["answer"] = model.bind_tools([weather], tool_choice="none").invoke(history).content
print(json.dumps(results))
