"""Tunes a running server's vision-language model to read handwritten digits, and tests it on others.

The digits are scikit-learn's: 8 by 8 pixels, collected by E. Alpaydin and C. Kaynak for the UCI repository (CC BY 4.0).

Usage: python examples/tune_digits.py http://127.0.0.1:8000 [--train 300] [--test 100]
"""

import argparse
import base64
import io
import json
import random
import time

from openai import OpenAI
from PIL import Image, ImageOps
from sklearn.datasets import load_digits


def question(pixels):
    digit = Image.fromarray((255 - pixels * 255 / 16).astype("uint8"))
    ImageOps.expand(digit, 4, "white").save(png := io.BytesIO(), "PNG")  # with no margin it looks like a mere blur
    # At low detail, so small an image is not enlarged and cut into many tiles.
    image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", "detail": "low"}
    text = "Which digit is this? Answer with the digit alone."
    return {"role": "user", "content": [{"type": "image_url", "image_url": image}, {"type": "text", "text": text}]}


def score(client, model, chats):
    right = 0
    for asked, answer in chats:
        reply = client.chat.completions.create(model=model, messages=[asked], temperature=0, max_tokens=4)
        right += reply.choices[0].message.content.strip(" .") == answer["content"]
    print(f"{model}: {right} of {len(chats)} are right")


def main(url, train, test):
    client, digits = OpenAI(base_url=f"{url}/v1", api_key="unused"), load_digits()
    chosen = random.Random(0).sample(range(len(digits.images)), train + test)
    chats = [[question(digits.images[i]), {"role": "assistant", "content": str(digits.target[i])}] for i in chosen]
    base = client.models.list().data[0].id
    score(client, base, chats[:test])

    lines = "\n".join(json.dumps({"messages": chat}) for chat in chats[test:])
    file = client.files.create(file=("digits.jsonl", lines.encode()), purpose="fine-tune")
    job = client.fine_tuning.jobs.create(model=base, training_file=file.id, seed=0)
    while not (job := client.fine_tuning.jobs.retrieve(job.id)).finished_at:
        time.sleep(2)
    if job.status != "succeeded":
        raise SystemExit(f"The job is {job.status}: {job.error}")
    print(f"Tuned in {job.finished_at - job.created_at} s")
    score(client, job.fine_tuned_model, chats[:test])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--train", type=int, default=300, help="images to tune on")
    parser.add_argument("--test", type=int, default=100, help="images to test on")
    main(**vars(parser.parse_args()))
