"""Fine-tunes with a focal loss, which spends less on the tokens that the model already gets right.

python examples/custom_loss.py [MODEL]
"""

import sys

import torch
from torch import Tensor

import nanotrain


def focal(logprobs: list[Tensor], rows: list[dict[str, str]]) -> Tensor:
    """`logprobs` has a 1-D tensor for each of the step's rows: its scored tokens, with gradients."""
    tokens = torch.cat(logprobs)
    return -((1 - tokens.exp()) ** 2 * tokens).mean()


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    data = "examples/tickets.csv#prompt=text,response=category"
    run = nanotrain.finetune(data, model=model, lora=True, loss=focal, epochs=2, out="runs/focal")
    print(nanotrain.load(run).generate("My parcel has not arrived.", max_new_tokens=10))
