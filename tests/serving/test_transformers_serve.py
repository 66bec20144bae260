"""`transformers serve`, in a process of its own on loopback."""

import json
import socket
import subprocess
import sys
import time
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from support.random_forms import any_widths, save_compressed
from support.tiny import make_tokenizer

import rankfold


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ask(server, port, body):
    """Waits for the server to start."""
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    for _ in range(1200):
        with socket.socket() as probe:
            if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.5)
    request = Request(url, json.dumps(body).encode(), headers)
    with build_opener(ProxyHandler({})).open(request, timeout=600) as answer:
        return json.load(answer)


def test_it_answers_as_the_model_does(tmp_path):
    folder, tokenizer, port = save_compressed(tmp_path / "out", any_widths()), make_tokenizer(), free_port()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    messages = [{"role": "user", "content": "w1 w2 w3"}]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, "--trust-remote-code"]
    command += ["--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            body = {"model": str(folder), "messages": messages, "max_tokens": 6, "temperature": 0}
            answer = ask(server, port, body)
        finally:
            print(printed := (tmp_path / "log").read_text())
            if server.poll() is None:
                for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                    process.kill()
    prompt = tokenizer.apply_chat_template(messages, return_tensors="pt")
    written = rankfold.load(folder).generate(**prompt, max_new_tokens=6, do_sample=False)[0, 3:]
    expected = tokenizer.decode(written, skip_special_tokens=True)
    assert answer["choices"][0]["message"]["content"].split() == expected.split() != []
    assert "not supported" not in printed and "LOAD REPORT" not in printed
