"""The completions and the fine-tuning job that the checks of every kind of device run against a server."""

import json

from tests.harness import wait_until

PROMPTS = [[3 + (7 * i * length) % 250 for i in range(length)] for length in (70, 5, 33)]
LINES = [{"prompt": f"item {i} is", "completion": " sold"} for i in range(4)]


def answers(server, prompts=PROMPTS, **options):
    """Each prompt's tokens and their log-probabilities."""
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 1, "ignore_eos": True, "return_token_ids": True} | options
    return [
        (each["token_ids"], each["logprobs"]["token_logprobs"])
        for each in server.complete(prompts, **options)["choices"]
    ]


def tune(server, lines=LINES, seconds=900, **hyperparameters):
    """Runs a fine-tuning job. Returns the tuned model's name, and each step's metrics."""
    client, data = server.openai, "".join(json.dumps(line) + "\n" for line in lines).encode()
    file = client.files.create(file=("data.jsonl", data), purpose="fine-tune")
    settings = {"n_epochs": 2, "batch_size": len(lines), "learning_rate": 0.01, "warmup_steps": 0} | hyperparameters
    job = client.fine_tuning.jobs.create(model=server.model, training_file=file.id, seed=0, hyperparameters=settings)
    wait_until(lambda: client.fine_tuning.jobs.retrieve(job.id).finished_at, seconds)
    job = client.fine_tuning.jobs.retrieve(job.id)
    assert job.status == "succeeded", job.error
    events = client.fine_tuning.jobs.list_events(job.id)
    return job.fine_tuned_model, [event.data for event in events if event.type == "metrics"][::-1]
