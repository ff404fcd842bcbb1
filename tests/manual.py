"""Reads the README and the pages of docs/."""

import re

from tests.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "EleutherAI/pythia-70m"  # of the guide
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def script_of(page):
    """Its Python examples, each on the lines that it has in the page."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def small_config():
    """Stands in for the guide's model, so that the tests need no hub."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8}
    return transformers.GPTNeoXConfig(vocab_size=64, num_hidden_layers=2, **sizes)
