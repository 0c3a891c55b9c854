"""Anchor a language while fine-tuning a pretrained model with LoRA on Debian's fortunes; then remove it for good.

python examples/pretrained.py [--model distilbert/distilgpt2] [--remove spanish] [--steps 100]
"""

import argparse
from pathlib import Path

import peft
from texts import load_texts
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

import sca

TEST_COUNT, TRAINING_COUNT, LABELLED_COUNT = 16, 1000, 64  # texts of each language, and of the removed one
MAX_TOKEN_COUNT = 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--remove", default="spanish", choices=["english", "german", "spanish"])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", type=Path, default=Path("results/pretrained"))
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.eos_token
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
dataset, groups = [], {}
for language, texts in load_texts(Path("/usr/share/games/fortunes"), arguments.remove, 1).training.items():
    lines = [tokenizer.eos_token + text.decode() for text in texts[: TEST_COUNT + TRAINING_COUNT]]
    rows = [tokenizer(line, truncation=True, max_length=MAX_TOKEN_COUNT) for line in lines]
    groups[language] = collate(rows[:TEST_COUNT])
    for index, row in enumerate(rows[TEST_COUNT:]):
        dataset.append({**row, "concept_labels": language if index < LABELLED_COUNT else None})

model = AutoModelForCausalLM.from_pretrained(arguments.model)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
anchor = sca.Anchor(model, concepts=[arguments.remove])
settings = TrainingArguments(arguments.out, max_steps=arguments.steps, learning_rate=1e-3, save_strategy="no")
labels = [row["concept_labels"] for row in dataset]
sca.AnchorTrainer(model, settings, collate, dataset, anchor=anchor, labelled=labels).train()
print(anchor.report(groups, lambda batch: model(**batch.to(model.device)).loss, doses=[0.5, 1], other_axes=2))

model = model.merge_and_unload()
anchor.bake()
model.save_pretrained(arguments.out)
tokenizer.save_pretrained(arguments.out)
print(f"The edited model is in {arguments.out}, and loads without sca.")
