"""A client on a transport that returns fixed bodies, and builders for those bodies."""

import json

import httpx2

from reasoning_guard import GuardedClient, report

GATEWAY, OPENAI, AZURE = "http://127.0.0.1:9/v1", "https://api.openai.com/v1", "https://a.openai.azure.com/openai/v1"
OPENROUTER, XAI = "https://openrouter.ai/api/v1", "https://api.x.ai/v1"
ASK = [{"role": "user", "content": "Hi"}]


class Server:
    """Gives `responses` in turn, and the last one from then on. A list is a stream, and a pair an error."""

    def __init__(self, *responses, url=GATEWAY, **policy):
        self.responses, self.sent = list(responses), []
        http_client = httpx2.Client(transport=httpx2.MockTransport(self))
        self.client = GuardedClient(
            base_url=url, api_key="k", http_client=http_client, max_retries=0, store="memory://", policy=policy
        )

    def __call__(self, request):
        self.sent.append(json.loads(request.content))
        response = self.responses.pop(0) if len(self.responses) > 1 else self.responses[0]
        if isinstance(response, list):
            return httpx2.Response(
                200, content="".join(f"data: {json.dumps(e)}\n\n" for e in response) + "data: [DONE]\n\n"
            )
        return (
            httpx2.Response(response[0], json=response[1])
            if isinstance(response, tuple)
            else httpx2.Response(200, json=response)
        )

    def chat(self, model="m", **options):
        response = self.client.chat.completions.create(model=model, messages=ASK, **options)
        if options.get("stream"):
            list(response)
        return report(response)

    @property
    def caps(self):
        return [body.get("max_tokens") or body.get("max_completion_tokens") for body in self.sent]


def build_completion(content="A", finish="stop", *, output_tokens=30, usage=None, message=None, **top):
    choice = {"index": 0, "finish_reason": finish, "message": {"content": content, **(message or {})}}
    return {
        "choices": [choice],
        "usage": {"prompt_tokens": 1000, "completion_tokens": output_tokens, **(usage or {})},
        **top,
    }


def build_chunks(*deltas, finish="stop", **last):
    return [
        *({"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], **last},
    ]


def build_response(*items, output_tokens=30, **top):
    return {
        "status": "completed",
        "output": list(items),
        "usage": {"input_tokens": 9, "output_tokens": output_tokens},
        **top,
    }
