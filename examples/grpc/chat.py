"""Streams a chat over gRPC. It needs grpcio-tools, which compiles the shipped proto as the program starts.

python chat.py 127.0.0.1:50051 "Why is the sky blue?"
"""

import os
import sys
from importlib import resources

import grpc

sys.path.append(str(resources.files("ltserve") / "proto"))  # or any folder with a copy of ltserve.proto
messages, services = grpc.protos_and_services("ltserve.proto")

address, question = sys.argv[1:]
key = [("authorization", f"Bearer {os.environ.get('LT_API_KEY', 'none')}")]
request = messages.ChatRequest(messages=[{"role": "user", "content": question}], temperature=0, max_tokens=200)
with grpc.insecure_channel(address) as channel:
    for reply in services.InferenceStub(channel).ChatStream(request, metadata=key, timeout=120):
        for choice in reply.choices:
            print(choice.text, end="", flush=True)
print()
