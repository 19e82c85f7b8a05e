"""Runs an agent of each framework to its end, with our tool and the framework's own client for an API."""

import asyncio

CLAUDE, GPT = "claude-sonnet-5-5", "gpt-4.1"
PATHS = {"anthropic": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}
CHART = "import matplotlib.pyplot as plt\nplt.figure(figsize=({}, 2), dpi=100)\nplt.plot([1, 3, 2])\nplt.show()\n"
FLOOD = "print('\\n'.join(map(str, range(300_000))))"


def weather() -> str:
    """Tells the weather. It stands for an agent's other tools."""
    return "Rain."


def langchain_model(api, **options):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if api == "anthropic":
        return ChatAnthropic(model=CLAUDE, **options)
    return ChatOpenAI(model=GPT, use_responses_api=api == "responses", **options)


def langchain(api, executor):
    from langchain.agents import create_agent

    from kernelexec.adapters.langchain import code_tool

    agent = create_agent(langchain_model(api), [code_tool(executor), weather])
    return agent.invoke({"messages": "Go."})["messages"][-1].text


def langgraph(api, executor):
    """A graph of one's own, which is async and streams."""
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from kernelexec.adapters.langchain import code_tool

    tools = [code_tool(executor), weather]
    model = langchain_model(api, streaming=True).bind_tools(tools)

    async def think(state):
        return {"messages": await model.ainvoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(think).add_node(ToolNode(tools))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return asyncio.run(graph.compile().ainvoke({"messages": "Go."}))["messages"][-1].text


def deepagents(api, executor):
    from deepagents import create_deep_agent

    from kernelexec.adapters.deepagents import Sandbox
    from kernelexec.adapters.langchain import code_tool

    backend = Sandbox(executor)
    tool = code_tool(executor, session_id=lambda: backend.session.session_id)
    agent = create_deep_agent(langchain_model(api), [tool, weather], backend=backend)
    return agent.invoke({"messages": "Go."})["messages"][-1].text


def ag2(api, executor, **options):
    from ag2 import Agent, config

    from kernelexec.adapters.ag2 import code_tool

    kinds = {
        "anthropic": config.AnthropicConfig,
        "chat": config.OpenAIConfig,
        "responses": config.OpenAIResponsesConfig,
    }
    model = kinds[api](CLAUDE if api == "anthropic" else GPT)
    agent = Agent("analyst", config=model, tools=[code_tool(executor), weather], **options)
    return asyncio.run(agent.ask("Go.")).body


def pydantic_ai(api, executor, **options):
    from pydantic_ai import Agent

    from kernelexec.adapters.pydantic_ai import code_tool

    model = f"anthropic:{CLAUDE}" if api == "anthropic" else f"openai-{api}:{GPT}"
    return asyncio.run(Agent(model, tools=[code_tool(executor), weather], **options).run("Go.")).output


def openai_agents(api, executor):
    import agents
    from openai import AsyncOpenAI

    from kernelexec.adapters.openai_agents import code_tool

    models = agents.OpenAIProvider(openai_client=AsyncOpenAI(), use_responses=api == "responses")
    agent = agents.Agent("analyst", model=GPT, tools=[code_tool(executor), agents.function_tool(weather)])
    config = agents.RunConfig(model_provider=models, tracing_disabled=True)
    return asyncio.run(agents.Runner.run(agent, "Go.", run_config=config)).final_output


def adk(api, executor, **options):
    from google.adk.agents import LlmAgent
    from google.adk.integrations.openai import OpenAILlm, OpenAIResponsesLlm
    from google.adk.models.anthropic_llm import AnthropicLlm
    from google.adk.runners import InMemoryRunner

    from kernelexec.adapters.adk import code_tool

    kinds = {"anthropic": AnthropicLlm, "chat": OpenAILlm, "responses": OpenAIResponsesLlm}
    model = kinds[api](model=CLAUDE if api == "anthropic" else GPT)
    runner = InMemoryRunner(LlmAgent(name="analyst", model=model, tools=[code_tool(executor), weather], **options))
    return asyncio.run(runner.run_debug("Go.", quiet=True))[-1].content.parts[0].text
