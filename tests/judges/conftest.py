import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mapdiff.plan.instrument import EndpointSettings


class Mock(ThreadingHTTPServer):
    """A loopback endpoint. `respond` maps the judged exchange to a reply, or to a status and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.keys, self.headers, self.files = [], [], [], {}
        self.respond = lambda shown: "80"
        self.says_when = True  # to try again

    def settings(self, **changes):
        return EndpointSettings(**{"url": f"{self.url}/v1", "model": "judge", "retries": 2} | changes)

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self._send(200 if self.path in self.server.files else 404, self.server.files.get(self.path, b""))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.append(self.headers["Authorization"])
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        [shown] = [line for line in request["messages"][0]["content"].split("\n") if line.startswith("{")]
        reply = self.server.respond(json.loads(shown))
        if isinstance(reply, str):
            reply = 200, {"model": "judge", "choices": [{"message": {"content": reply}}]}
        status, body = reply
        self._send(status, body if isinstance(body, bytes) else json.dumps(body).encode())

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.server.says_when:
            self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keep test output clean."""


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    """A chat model wired to reply "75" and stop."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"<unk>": 0, "<end>": 1, "75": 2, "<turn>": 3}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="<end>", extra_special_tokens=["<turn>"]
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %} <turn>"
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=4, max_position_embeddings=256, bos_token_id=None, eos_token_id=1, **sizes
    )
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(4))
        model.lm_head.weight.copy_(20 * torch.eye(4)[[0, 1, 1, 2]].T)  # <turn> → 75 → <end>
    folder = tmp_path_factory.mktemp("models") / "judge"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
