"""Runs in SGLang's Python, which has the `openai` package: constrained chats, streamed or not."""

import json
import sys

import openai

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
ASKS = {
    "response_format": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    },
    "named tool": {
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "visit"}},
    },
    "strict tool": {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
}
CHAT = [{"role": "system", "content": "Answer."}, {"role": "user", "content": "Italy's capital?"}]


def ask(client, options, stream):
    reply = client.chat.completions.create(
        model="default", messages=CHAT, temperature=0, max_tokens=48, stream=stream, **options
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    messages = [choice.delta if stream else choice.message for choice in choices]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    return {
        "content": "".join(message.content or "" for message in messages),
        "name": "".join(call.name or "" for call in calls),
        "arguments": "".join(call.arguments or "" for call in calls),
        "finish_reason": choices[-1].finish_reason,
    }


if __name__ == "__main__":
    client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none", timeout=900, max_retries=0)
    replies = {name: [ask(client, ASKS[name], stream) for stream in (False, True)] for name in ASKS}
    print(json.dumps(replies))
