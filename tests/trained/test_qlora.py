"""The main job: a 4-bit base with a LoRA answers real rows under a schema."""

import csv
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, DataCollatorForSeq2Seq

from endpoint.cli import main
from tests.cli.commands import records
from tests.conftest import REAL_MODEL, SHARED, needs_shared

pytestmark = [needs_shared, pytest.mark.timeout(1800)]

SYSTEM = "Classify the question."
ROWS = 32
TRAINING_ROWS = 160


def prompt_of(tokenizer, text):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def train(tokenizer, rows, folder):
    torch.manual_seed(0)
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(REAL_MODEL).float(), lora)
    examples = []
    for row in rows:
        prompt = tokenizer.encode(prompt_of(tokenizer, row["text"]))
        answer = tokenizer.encode(json.dumps({"label": row["label"]}) + tokenizer.eos_token)
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(rows) // 4)
    for batch in torch.utils.data.DataLoader(examples, 4, collate_fn=DataCollatorForSeq2Seq(tokenizer)):
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def written_by_peft(tokenizer, rows, folder):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        REAL_MODEL, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    prompts = [prompt_of(tokenizer, row["text"]) for row in rows]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    tokens = PeftModel.from_pretrained(base, folder).generate(**batch, do_sample=False, max_new_tokens=10)
    return tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_4bit_base_with_a_lora_answers_real_rows_as_peft_does(tmp_path, monkeypatch, capsys):
    with (SHARED / "labelled/trec.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["label"] for row in rows})
    schema = {"properties": {"label": {"enum": labels}}, "required": ["label"], "additionalProperties": False}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps({"type": "object"} | schema))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows[:ROWS])))
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    train(tokenizer, rows[-TRAINING_ROWS:], "lora")

    command = "eval --model lora --device cpu --quantization 4bit --input rows.jsonl --prompt-column text"
    command += " --expected label --schema schema.json --no-probabilities --output answers.jsonl --json"
    capsys.readouterr()
    assert main([*command.split(), "--system", SYSTEM]) == 0
    (scores,) = json.loads(capsys.readouterr().out).values()
    ours = [record["generated_text"] for record in records((tmp_path / "answers.jsonl").read_text())]
    same = sum(a == b for a, b in zip(ours, written_by_peft(tokenizer, rows[:ROWS], "lora"), strict=True))
    print(f"accuracy {scores['accuracy']:.0%}; {same} of {ROWS} answers are peft's")
    assert (scores["rows"], scores["valid"]) == (ROWS, 1)
    # The commonest label has 28% of the rows.
    assert scores["accuracy"] >= 0.55
    # Rounding may turn a near tie.
    assert same >= ROWS - 2
