"""The peer of `serve`: FastAPI around transformers' pipeline, which returns its best label."""

import os

import torch
import transformers
from fastapi import FastAPI
from pydantic import BaseModel

torch.set_num_threads(int(os.environ["PEER_THREADS"]))
# A head's weights do not change its speed.
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    os.environ["PEER_MODEL"], num_labels=77
)
classify = transformers.pipeline("text-classification", model, tokenizer=os.environ["PEER_MODEL"])
app = FastAPI()


class Body(BaseModel):
    inputs: str


@app.post("/predict")
async def predict(body: Body):
    """It blocks the loop, which is faster than FastAPI's pool of threads."""
    return classify(body.inputs)


@app.post("/threaded")
def threaded(body: Body):
    return classify(body.inputs)


@app.get("/health")
async def health():
    return {}
