"""Conversations to tokens and masks, beside `apply_chat_template` of `transformers`."""

import functools
import itertools
import json
import os
import pathlib
import random
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from typing import Any

import jaxfeed as jf
from bench.cells import PER_CPU_SECOND, Cell, Figures, Goal, Workload

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers needs tokenizers 0.x, so `make` installs it into a folder of its own.
_TRANSFORMERS = pathlib.Path(sys.prefix, "transformers")
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _conversations(has_tools: bool) -> list[dict[str, Any]]:
    """One to five exchanges, cut from Python's library. With tools, no two rows offer the same."""
    text = pathlib.Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()
    rng, rows = random.Random(0), []

    def said(role: str, longest: int) -> dict[str, Any]:
        start = rng.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + rng.randrange(20, longest)].strip()}

    for number in range(2000):
        messages, name = [], f"search_{number}"
        for _ in range(rng.randint(1, 5)):
            call = {"name": name, "arguments": {"query": said("", 60)["content"], "top": number}}
            called = said("assistant", 99) | {
                "tool_calls": [{"type": "function", "function": call}]
            }
            work = [called, said("tool", 600)] * has_tools
            messages += [said("user", 400), *work, said("assistant", 1200)]
        offered = {"name": name, "description": said("", 200)["content"]}
        rows.append({"messages": messages, "tools": [offered] if has_tools else None})
    return rows


def _rate(convert: Callable[[list[Any]], Any], has_tools: bool, seconds: float) -> Figures:
    rows = _conversations(has_tools)
    groups = itertools.cycle([rows[at : at + 100] for at in range(0, len(rows), 100)])
    convert(next(groups))
    count, start, cpu = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < seconds:
        convert(next(groups))
        count += 100
    return {"rate": count / elapsed, PER_CPU_SECOND: count / (time.process_time() - cpu)}


def _jaxfeed(has_tools: bool, has_marks: bool, folder: pathlib.Path, seconds: float) -> Figures:
    template = _TEMPLATE
    for mark in () if has_marks else ("{% generation %}", "{% endgeneration %}"):
        template = template.replace(mark, "")
    chat = jf.text.chat(_MODEL, template=template, tools="tools")
    return _rate(lambda rows: list(map(chat, rows)), has_tools, seconds)


def _transformers(has_tools: bool, folder: pathlib.Path, seconds: float) -> Figures:
    path = os.pathsep.join(map(str, [_TRANSFORMERS, pathlib.Path(__file__).parents[1]]))
    command = [sys.executable, "-m", "bench.chats", json.dumps([has_tools, seconds])]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    return dict(json.loads(output.splitlines()[-1]))


def _workload(has_tools: bool) -> Workload:
    cells = [
        Cell("jaxfeed", setting, "tokenizers", functools.partial(_jaxfeed, has_tools, has_marks))
        for setting, has_marks in (("a template with marks", True), ("one without", False))
    ]
    if _TRANSFORMERS.exists():
        measure = functools.partial(_transformers, has_tools)
        cells.append(Cell("transformers", "apply_chat_template", "tokenizers", measure))
    summary = f"conversations{' with tool calls' * has_tools} to tokens and masks, one at a time"
    goals = [Goal(1, "transformers"), Goal(1, "transformers", PER_CPU_SECOND)]
    return Workload(summary, "rows/s", cells, goals)


WORKLOADS = {"chat": _workload(False), "chat-tools": _workload(True)}

if __name__ == "__main__":
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    apply = functools.partial(
        tokenizer.apply_chat_template, chat_template=_TEMPLATE, return_assistant_tokens_mask=True
    )

    def _convert(rows: list[Any]) -> Any:
        return [apply(row["messages"], row["tools"]) for row in rows]

    print(json.dumps(_rate(_convert, *json.loads(sys.argv[1]))))
