"""The Responses API of OpenAI and Azure."""

from dataclasses import dataclass
from itertools import pairwise

from tests.frameworks.state_servers.conversation import FOLLOW_UP_INDEX, build_error, read_text

_USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens": 50,
    "output_tokens_details": {"reasoning_tokens": 30},
    "total_tokens": 150,
}
_UNVERIFIED = "could not be verified. Reason: Encrypted content could not be decrypted or parsed."


@dataclass
class ResponsesServer:
    model: str
    invalid_content_code: str | None = "invalid_encrypted_content"
    fails_over: bool = False
    """Whether a gateway sends the follow-up question to another resource, which cannot decrypt the earlier state."""
    api = "responses"
    extra_body = None

    def find_lost_turns(self, body, earlier_turns, turn):
        items = body["input"] if isinstance(body["input"], list) else []
        is_other_resource = self.fails_over and turn.index == FOLLOW_UP_INDEX
        outputs = {earlier.create_id("rs_"): _build_output(earlier) for earlier in earlier_turns}
        sent_ids = [item.get("id") for item in items]
        for item, following in pairwise([*items, {}]):
            if item.get("type") == "reasoning":
                issued = None if is_other_resource else outputs.get(item.get("id"))
                self._check_reasoning(item, following, issued, is_stored=body.get("store") is not False)
        for reasoning_id, (_, output, *_) in outputs.items():
            if output["id"] in sent_ids and reasoning_id not in sent_ids:
                subject = f"Item '{output['id']}' of type '{output['type']}'"
                raise build_error(f"{subject} was provided without its required 'reasoning' item: '{reasoning_id}'.")
        counts = {earlier.index: sent_ids.count(earlier.create_id("rs_")) for earlier in earlier_turns}
        return [] if is_other_resource else [index for index, count in counts.items() if count != 1]

    def _check_reasoning(self, item, following, issued, *, is_stored):
        if content := item.get("encrypted_content"):
            if not issued or content != issued[0]["encrypted_content"]:
                message = f"The encrypted content {content[:4]}...{content[-4:]} {_UNVERIFIED}"
                raise build_error(message, code=self.invalid_content_code)
        elif not (issued and is_stored):
            reason = "" if is_stored else " Items are not persisted when `store` is set to false."
            raise build_error(f"Item with id '{item.get('id')}' not found.{reason}", 404, param="input")
        if (following.get("call_id"), read_text(following)) != (issued[1].get("call_id"), read_text(issued[1])):
            message = f"Item '{item['id']}' of type 'reasoning' was provided without its required following item."
            raise build_error(message, param="input")

    def build_response(self, turn):
        envelope = {"id": turn.create_id("resp_"), "object": "response", "created_at": 1, "model": self.model}
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return envelope | settings | {"status": "completed", "output": _build_output(turn), "usage": _USAGE}

    def build_events(self, turn, body):
        response = self.build_response(turn)
        events = [("created", {"response": response | {"status": "in_progress", "output": [], "usage": None}})]
        for index, item in enumerate(response["output"]):
            events += [(name, {"output_index": index, **fields}) for name, fields in _list_item_events(item)]
        events.append(("completed", {"response": response}))
        return [{"type": f"response.{name}", "sequence_number": n, **fields} for n, (name, fields) in enumerate(events)]


def _build_output(turn):
    reasoning = {"id": turn.create_id("rs_"), "summary": [], "encrypted_content": turn.create_id("gAAAAAB")}
    text = {"type": "output_text", "text": turn.text, "annotations": []}
    message = {"type": "message", "id": turn.create_id("msg_"), "role": "assistant", "content": [text]}
    calls = [
        {"type": "function_call", "id": f"fc_{call_id[5:]}", "call_id": call_id, "name": name, "arguments": arguments}
        for call_id, name, arguments in turn.calls
    ]
    return [{"type": "reasoning", **reasoning}, *(item | {"status": "completed"} for item in calls or [message])]


def _list_item_events(item):
    reference = {"item_id": item["id"]}
    if item["type"] == "reasoning":  # only the `done` event has the whole encrypted content
        initial, events = {"encrypted_content": item["encrypted_content"][:12]}, []
    elif item["type"] == "function_call":
        initial = {"arguments": "", "status": "in_progress"}
        events = [
            ("function_call_arguments.delta", reference | {"delta": item["arguments"]}),
            ("function_call_arguments.done", reference | {"arguments": item["arguments"], "name": item["name"]}),
        ]
    else:
        initial, (part,) = {"content": [], "status": "in_progress"}, item["content"]
        reference |= {"content_index": 0}
        events = [
            ("content_part.added", reference | {"part": part | {"text": ""}}),
            ("output_text.delta", reference | {"delta": part["text"], "logprobs": []}),
            ("output_text.done", reference | {"text": part["text"], "logprobs": []}),
            ("content_part.done", reference | {"part": part}),
        ]
    return [("output_item.added", {"item": item | initial}), *events, ("output_item.done", {"item": item})]
