"""Trains a LoRA on train.csv, whose tickets and labels are made up: python train.py BASE_MODEL FOLDER"""

import csv
import json
import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

HERE = Path(__file__).parent
SYSTEM = (HERE / "system.txt").read_text(encoding="utf-8").strip()
# The label of a token that adds nothing to the loss.
IGNORED = -100


def encode(tokenizer: AutoTokenizer, row: dict[str, str]) -> dict[str, list[int]]:
    """The prompt as it will be served, then the answer and the end token. Only those two are learned."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["ticket"]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    label = {"team": row["team"], "urgent": row["urgent"].lower() == "true"}
    answer = [*tokenizer.encode(json.dumps(label), add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def train(base: str, folder: str) -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    with (HERE / "train.csv").open(encoding="utf-8-sig", newline="") as file:
        examples = [encode(tokenizer, row) for row in csv.DictReader(file)]
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base).float(), lora)
    arguments = TrainingArguments(
        folder,
        num_train_epochs=4,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_strategy="epoch",
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), examples).train()
    model.save_pretrained(folder)


if __name__ == "__main__":
    train(*sys.argv[1:])
