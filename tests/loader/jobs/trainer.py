"""trainer.py FOLDER WORK LAST_STEP"""

import json
import sys
from pathlib import Path

import transformers

import sharder
from tests.loader.jobs import end_job


def tiny_model(**options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, use_cache=False, initializer_range=0.5, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def train(folder, work, last_step):
    args = transformers.TrainingArguments(
        work / "out", max_steps=last_step, per_device_train_batch_size=2, save_steps=2, use_cpu=True, ddp_backend="gloo"
    )
    is_resumed = any((work / "out").glob("checkpoint-*"))
    model, loader = tiny_model(), sharder.Loader(folder, 2, 8, pack=True)
    with (work / f"rows{args.process_index}").open("a") as rows:
        model.register_forward_pre_hook(
            lambda _, __, inputs: print(json.dumps(inputs["input_ids"].tolist()), file=rows), with_kwargs=True
        )
        trainer = transformers.Trainer(model=model, args=args, train_dataset=loader.as_dataset(format="hf"))
        trainer.train(resume_from_checkpoint=is_resumed)
    end_job(trainer.accelerator)


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
