"""A loop of one's own: after a first pass, it trains only on the rows that the model found hardest.

python examples/custom_loop.py [MODEL]
"""

import csv
import sys

import nanotrain

with open("examples/tickets.csv", encoding="utf-8", newline="") as file:
    rows = [{"prompt": row["text"], "response": row["category"]} for row in csv.DictReader(file)]

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
trainer = nanotrain.Trainer(model, lora=True)
for lr in (2e-3, 1e-3, 5e-4):
    losses = []
    for first in range(0, len(rows), 8):
        result = trainer.forward_backward(rows[first : first + 8])
        trainer.step(lr=lr)
        losses += [-logprobs.sum().item() for logprobs in result.logprobs]
    print(f"{len(rows)} rows, loss {sum(losses) / len(rows):.3f} for each")
    threshold = sorted(losses)[len(losses) // 3]
    rows = [row for row, loss in zip(rows, losses, strict=True) if loss >= threshold]

print(trainer.generate_all(["My parcel has not arrived.", "I was charged twice."], max_new_tokens=10))
trainer.save("runs/hardest")
