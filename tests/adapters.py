"""Adapters written by PEFT, training data, and jobs driven through the official SDK."""

import json
import random
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from tests.checkpoints import has_experts, oracle
from tests.harness import wait_until

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ENDED = ("succeeded", "failed", "cancelled")
WORDS = ["red", "green", "blue", "cat", "dog", "fish", "one", "two", "three", "sun", "moon", "star"]


def make_adapter(base, folder, seed=0, **settings):
    """B is not zero, or ignoring the adapter would go unnoticed."""
    torch.manual_seed(seed)
    config = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "init_lora_weights": False} | settings
    peft.get_peft_model(oracle(base), peft.LoraConfig(task_type="CAUSAL_LM", **config)).save_pretrained(folder)
    return folder


def make_trained_adapter(base, folder, change_model=None, **settings):
    """Saves an adapter in which everything that PEFT would train has moved. Returns the model as it was trained."""
    torch.manual_seed(0)
    model = oracle(base)
    if change_model:
        change_model(model)
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "o_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config))
    disturb(model).save_pretrained(folder)
    return model.eval()


def disturb(model):
    # A tied head's factors are views of the embedding's, so each storage moves once.
    for tensor in {each.data_ptr(): each for each in model.parameters() if each.requires_grad}.values():
        tensor.data += 0.05 * torch.randn_like(tensor)
    return model


def add_tokens(base, folder, **special):
    """Saves the base's tokenizer with two more tokens, and returns what resizes a model for it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<intent>", "<end>"], special_tokens=True)
    tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(folder)
    return lambda model: model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / CONFIG).read_text()) | changes
    (folder / CONFIG).write_text(json.dumps({name: value for name, value in config.items() if name not in drop}))
    return folder


def everything(model_type):
    """Settings that adapt a mixture's experts and routers too."""
    if not has_experts(model_type):
        return {}
    dense = r"self_attn\.\w+_proj\w*|shared_mlp\.\w+put_linear|(0\.mlp|shared_experts)\.\w+_proj|router\.proj"
    dense += r"|(linear_attn|conv|mamba)\.\w+_proj\w*|shared_expert(\.\w+_proj|_gate)|0\.feed_forward\.w\d"
    dense += r"|mixer\.(?!out_)\w+_proj"  # PEFT refuses Nemotron's out_proj
    parameters = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj", "router.weight", "gate.weight"]
    return {"target_modules": rf".*\.({dense})", "target_parameters": parameters}


def with_adapter(base, folder, **options):
    return peft.PeftModel.from_pretrained(oracle(base), folder, **options)


def tensors(folder):
    return safetensors.torch.load((folder / WEIGHTS).read_bytes())


def edit_tensors(folder, change):
    safetensors.torch.save_file(change(tensors(folder)), folder / WEIGHTS)
    return folder


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def preference(question, better, worse):
    outputs = ([{"role": "assistant", "content": text}] for text in (better, worse))
    return {"input": {"messages": [{"role": "user", "content": question}]}} | dict(
        zip(("preferred_output", "non_preferred_output"), outputs, strict=True)
    )


def chats(count, seed=0):
    rng = random.Random(seed)
    return [chat(" ".join(rng.choices(WORDS, k=rng.randint(1, 9))), "yes indeed") for _ in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def upload(client, rows):
    """`rows` may also be a file's bytes or its path."""
    file = rows if isinstance(rows, Path) else ("data.jsonl", rows if isinstance(rows, bytes) else jsonl(rows))
    return client.files.create(file=file, purpose="fine-tune")


def start_job(
    server, rows, validation=None, *, model=None, method="supervised", suffix=None, metadata=None, **settings
):
    client = server.openai
    return client.fine_tuning.jobs.create(
        model=model or server.model,
        training_file=upload(client, rows).id,
        validation_file=validation and upload(client, validation).id,
        method={"type": method, method: {"hyperparameters": settings}},
        suffix=suffix,
        metadata=metadata,
        seed=7,
    )


def wait_for(server, job, statuses=ENDED):
    return wait_until(lambda: (now := server.jobs.retrieve(job.id)).status in statuses and now, 120)


def finish(server, job):
    job = wait_for(server, job)
    assert job.status == "succeeded", job.error
    return server.openai.fine_tuning.jobs.retrieve(job.id)


def events_of(server, job):
    """Oldest first."""
    return list(server.openai.fine_tuning.jobs.list_events(job.id, limit=1000))[::-1]


def latest_step(server, job):
    events = server.openai.fine_tuning.jobs.list_events(job.id, limit=5).data
    return max((event.data["step"] for event in events if event.data), default=0)


def download(server, job, folder):
    folder.mkdir()
    for file_id in job.result_files:
        server.openai.files.content(file_id).write_to_file(folder / server.openai.files.retrieve(file_id).filename)
    return folder
