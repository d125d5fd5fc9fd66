"""Fine-tunes a pretrained language model with LoRA. Only the import of Trainer is Stayline's.

stayline run --replicas 2 --kill_every 30s -- python examples/pytorch/lora.py

AutoModelForCausalLM.from_pretrained("lora/final") then loads the result.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from datasets import Dataset
from language_model import digest
from peft import LoraConfig, get_peft_model

from stayline.transformers import Trainer


def paragraphs(path: Path | None) -> list[str]:
    """The default text is the reference manual that comes with Python."""
    text = path.read_text("utf-8-sig") if path else "\n\n".join(topics.values())
    joined = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    return [paragraph for paragraph in dict.fromkeys(joined) if len(paragraph) > 80]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="A name or a folder")
    parser.add_argument("--text", type=Path, help="With empty lines between its paragraphs")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=64, help="The most in one sample")
    flags = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(paragraphs(flags.text), truncation=True, max_length=flags.tokens)
    data = Dataset.from_dict(dict(tokens)).train_test_split(test_size=16, seed=0)
    model = get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(flags.model),
        LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32),
    )
    arguments = transformers.TrainingArguments(
        "lora",
        max_steps=flags.steps,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=0.25,
        save_steps=0.25,
        save_total_limit=1,
        load_best_model_at_end=True,
        report_to="tensorboard",
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model("lora/final")
    print(f"weights {digest(p for p in model.parameters() if p.requires_grad)}")


if __name__ == "__main__":
    main()
