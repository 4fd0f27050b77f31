"""Tool loops of the published Granite MoE over the Messages API and the Responses API, directly
and through a router, each with a rank killed in mid-stream. The clients are the `anthropic` and
`openai` packages, and then two agent frameworks. It downloads 2.6 GB, so CI does not run it.

    pip install 'pydantic-ai-slim[anthropic]' openai-agents
    python tests/e2e/granite_agents_check.py
"""

import asyncio
import json
import signal
from collections.abc import Callable, Coroutine
from typing import Any

import agents
import anthropic
import openai
import pydantic_ai
from agent_loops import WEATHER, Loop, MessagesLoop, ResponsesLoop
from cell import Node, serving
from faults import Client, send
from granite_check import MODEL
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

# Asked the same way twice, this small model leaves the tag out of its second call.
QUESTIONS = {
    "Boston": "What's the weather in Boston?",
    "Paris": "Use the tool to get the weather in Paris.",
}


class Killer:
    """Kills the cell's last rank at the second delta that it is told of."""

    def __init__(self, cell: Client) -> None:
        self._cell = cell
        self._before = cell.once("ready")
        self._deltas = 0

    def on_delta(self) -> None:
        self._deltas += 1
        if self._deltas == 2:
            send([self._before["ranks"][-1]["pid"]], signal.SIGKILL)

    def check(self) -> None:
        """Call it as the stream ends: it cannot have ended before the cell was back."""
        cluster = self._cell.ok("/cluster")
        assert (cluster["state"], cluster["epoch"]) == ("ready", self._before["epoch"] + 1), cluster


def check_loop(loop: Loop, cell: Client) -> None:
    turns = []
    for city, question in QUESTIONS.items():
        loop.ask(question)
        killer = Killer(cell) if city == "Paris" else None
        call = loop.turn(killer.on_delta) if killer else loop.turn()
        if killer:
            killer.check()
        answer = loop.turn()
        assert call.cities == [city], call
        assert str(WEATHER[city]["celsius"]) in answer.text, answer
        assert answer.cached_tokens >= call.prompt_tokens, (call, answer)
        turns += [call, answer]
    for turn in turns:
        print(f"  {turn}")


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return json.dumps(WEATHER[city])


async def run_pydantic_ai(url: str, question: str, on_delta: Callable[[], None]) -> str:
    async def watch(_context: object, events: Any) -> None:
        async for event in events:
            if isinstance(event, pydantic_ai.PartDeltaEvent):
                on_delta()

    async with anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
        agent = pydantic_ai.Agent(model, tools=[get_weather])
        settings: Any = {"max_tokens": 60, "temperature": 0}
        settings["extra_headers"] = {"anthropic-version": "2023-06-01"}  # It has a temperature.
        result = await agent.run(question, model_settings=settings, event_stream_handler=watch)
    return str(result.output)


async def run_openai_agents(url: str, question: str, on_delta: Callable[[], None]) -> str:
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client:
        agent = agents.Agent(
            name="forecaster",
            model=agents.OpenAIResponsesModel(MODEL, client),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=60),
            tools=[agents.function_tool(get_weather)],
        )
        result = agents.Runner.run_streamed(agent, question)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith(".delta"):
                on_delta()
    return str(result.final_output)


def check_agent(run: Callable[..., Coroutine[Any, Any, str]], url: str, cell: Client) -> None:
    killer = Killer(cell)
    answer = asyncio.run(run(url, QUESTIONS["Boston"], killer.on_delta))
    killer.check()
    assert str(WEATHER["Boston"]["celsius"]) in answer, answer
    print(f"  {answer}")


def main() -> None:
    agents.set_tracing_disabled(True)
    flags = ("--dtype", "float32", "--context-length", 1024, "--tp", 2)
    with (
        serving(MODEL, *flags) as server,
        Node("route", "--port", 0, "--worker", server.url) as node,
    ):
        cell, router = Client(server.nodes), Client([node])
        for way, front in (("directly", cell), ("through the router", router)):
            for make_loop in (MessagesLoop, ResponsesLoop):
                front.once("ready")
                print(f"{make_loop.__name__}, {way}:")
                check_loop(make_loop(front.url, cache_salt=f"{make_loop.__name__} {way}"), cell)
            for run in (run_pydantic_ai, run_openai_agents):
                print(f"{run.__name__}, {way}:")
                check_agent(run, front.url, cell)


if __name__ == "__main__":
    main()
