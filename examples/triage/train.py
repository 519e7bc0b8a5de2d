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

from endpoint.decisions import messages_for

HERE = Path(__file__).parent
(QUESTION,) = json.loads((HERE / "questions.json").read_bytes())
# The label of a token that adds nothing to the loss.
IGNORED = -100


def encode(tokenizer: AutoTokenizer, row: dict[str, str]) -> dict[str, list[int]]:
    """The prompt as it will be served, and then the label. Only that is learned."""
    messages = messages_for(row["ticket"], QUESTION)
    text = tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    answer = tokenizer.encode(f" {row['team']}", add_special_tokens=False)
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
        num_train_epochs=3,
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
