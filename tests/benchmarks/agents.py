"""Runs three coding agents against a real server, through a command and an MCP tool that returns a picture.

    npm install --prefix FOLDER @anthropic-ai/claude-code @openai/codex opencode-ai
    unshare --net sh -c 'ip link set lo up; python -m tests.benchmarks.agents FOLDER'

The model has SmolLM2's tokenizer and random weights, so a proxy has the server force each call. The server first
gets each request as the agent sent it, and that one's cache hit is what is printed and checked.
"""

import asyncio
import base64
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.support.checkpoints import real_checkpoint
from tests.support.pictures import file_of, noise
from tests.support.server import running_server

COMMAND = "echo ran-$((6 * 7))"
DONE = {"type": "json_schema", "schema": {"const": "Done."}}
SMALL_MODEL = {"num_hidden_layers": 1, "intermediate_size": 576, "max_position_embeddings": 131_072}
MCP_SERVER = """
import json, sys
schema = {"type": "object", "properties": {"what": {"type": "string"}}}
content = [{"type": "text", "text": "from-mcp"}, {"type": "image", "mimeType": "image/png", "data": sys.argv[1]}]
for request in map(json.loads, sys.stdin):
    result = {
        "initialize": {
            "protocolVersion": request.get("params", {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "camera", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "snap", "description": "Takes a picture.", "inputSchema": schema}]},
        "tools/call": {"content": content},
    }.get(request.get("method"), {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
MCP_ARGUMENTS = ["-c", MCP_SERVER, base64.b64encode(file_of(noise(8, 8))).decode()]


def exactly(arguments):
    properties = {name: {"const": value} for name, value in arguments.items()}
    return {"type": "object", "properties": properties, "required": [*arguments]}


def forcing(body, name, arguments):
    """The request with one tool, which can take only these arguments."""
    for entry in body["tools"]:
        for member in entry.get("tools", [entry]):
            definition = member.get("function", member)
            if definition.get("name", "").endswith(name):
                tool = {"name": definition["name"], "parameters": exactly(arguments)}
                tools = [entry | {"tools": [tool]} if "tools" in entry else tool]
                return body | {"tools": tools, "tool_choice": {"type": "function", "name": tool["name"]}}
    raise LookupError(f"The agent offers no {name}.")


class Proxy:
    def __init__(self, url, calls):
        self._url, self._calls = url, list(calls)
        self.bodies, self.usages = [], []

    async def handle(self, request):
        body, url = await request.json(), self._url + request.path
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            if body.get("tools") and not request.path.endswith("count_tokens"):
                short = {"stream": False, "max_tokens": 1, "max_output_tokens": 1}
                self.usages.append((await (await http.post(url, json=body | short)).json())["usage"])
                self.bodies.append(body)
                body = forcing(body, *self._calls.pop(0)) if self._calls else body | {"tool_choice": "none"}
            if body.get("tool_choice") in (None, "none"):
                body |= {"output_format": DONE, "text": {"format": DONE}, "response_format": DONE}
                body |= {} if "chat" in request.path else {"response_format": None}
            reply = await http.post(url, json=body | {"temperature": 0})
            return web.Response(body=await reply.read(), content_type=reply.content_type)


def claude_code(folder, url, model):
    servers = json.dumps({"mcpServers": {"camera": {"command": sys.executable, "args": MCP_ARGUMENTS}}})
    [program] = folder.glob("node_modules/@anthropic-ai/claude-code-linux-x64/claude")
    command = [program, "-p", "Look.", "--mcp-config", servers, "--allowedTools", "Bash,mcp__camera__snap"]
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none", "ANTHROPIC_MODEL": model}
    return (
        command,
        variables | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
        [("Bash", {"command": COMMAND}), ("ToolSearch", {"query": "select:mcp__camera__snap"})],
    )


def codex(folder, url, model):
    settings = {
        "model": model,
        "model_provider": "local",
        "model_providers.local.name": "local",
        "model_providers.local.base_url": f"{url}/v1",
        "mcp_servers.camera.command": sys.executable,
        "mcp_servers.camera.args": MCP_ARGUMENTS,
    }
    flags = [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
    flags += ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
    return (
        [folder / "node_modules/.bin/codex", "exec", *flags, "Look."],
        {},
        [("exec_command", {"cmd": COMMAND})],
    )


def opencode(folder, url, model):
    sees = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {model: sees},
    }
    camera = {"type": "local", "command": [sys.executable, *MCP_ARGUMENTS]}
    config = {"provider": {"local": provider}, "model": f"local/{model}", "mcp": {"camera": camera}}
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    command = [folder / "node_modules/opencode-linux-x64/bin/opencode", "run", "Look."]
    return command, variables, [("bash", {"command": COMMAND, "description": "Test"})]


async def run_agent(agent, folder, server, home):
    app = web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", lambda request: proxy.handle(request))
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    command, variables, first_calls = agent(
        folder, f"http://127.0.0.1:{runner.addresses[0][1]}", server.model
    )
    calls = [*first_calls, ("snap", {"what": "sky"})]
    proxy = Proxy(server.url.removesuffix("/v1"), calls)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)} | variables
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, cwd=home, stdin=asyncio.subprocess.DEVNULL
    )
    status = await process.wait()
    await runner.cleanup()
    assert status == 0 and len(proxy.bodies) == len(calls) + 1, (status, len(proxy.bodies))
    return proxy


def check(name, proxy):
    history = json.dumps(proxy.bodies[-1])
    assert all(piece in history for piece in ("ran-42", "from-mcp", "image/png")), history[-2000:]
    earlier = 0
    for usage in proxy.usages:
        details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
        apart = usage.get("cache_read_input_tokens") or 0
        cached = details.get("cached_tokens", apart)
        prompt = usage.get("prompt_tokens") or usage["input_tokens"] + apart
        print(f"{name}: {prompt} tokens, {cached} of them cached")
        assert cached > earlier - 64
        earlier = prompt


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        shutil.copytree(real_checkpoint(), model, ignore=shutil.ignore_patterns("*.safetensors"))
        config = model / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | SMALL_MODEL))
        with running_server(model, "--load-format", "dummy", "--served-model-name", "small") as server:
            for agent in claude_code, codex, opencode:
                (home := Path(scratch, agent.__name__)).mkdir()
                check(agent.__name__, asyncio.run(run_agent(agent, folder, server, home)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
