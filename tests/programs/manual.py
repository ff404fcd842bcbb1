"""Runs each page's Python examples as one script, in a folder that holds the guide's model."""

import os
import sys

import distgemm as dg
from tests.jobs import reported
from tests.manual import PAGES, script_of
from tests.programs.hugging_face import save_once, small_tokenizer
from tests.programs.models import small
from tests.programs.transformer import shared_folder

MODEL = "EleutherAI/pythia-70m"  # a small one stands in, so that the test needs no hub
SCRIPTS = {page.stem: page for page in PAGES if script_of(page)}

if __name__ == "__main__":
    with dg.init() as group:
        folder = shared_folder("manual")
        model = small("gpt_neox")
        save_once(group, folder / MODEL, model, small_tokenizer())
        os.chdir(folder)
        for name in sys.argv[1:]:
            with reported(name):
                page = SCRIPTS[name]
                exec(compile(script_of(page), page, "exec"), {})
