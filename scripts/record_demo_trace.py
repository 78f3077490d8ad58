"""Record the trace that `ngramd demo` replays: a small model's greedy answers to our prompts.

pip install torch transformers
python scripts/record_demo_trace.py cli/demo_trace.jsonl
"""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESPONSE_TOKENS_MAX = 200

PROMPTS = {
    "fix-a-bug": """This function should return the mean, but it returns the sum. Write the whole
function again with the bug fixed.

def mean_latency(samples):
    if not samples:
        raise ValueError("no samples were recorded")
    total = 0.0
    for sample in samples:
        total += sample.end_time - sample.start_time
    return total""",
    "add-docstrings": """Add a one-line docstring to each method of this class.

class Inventory:
    def __init__(self):
        self.counts = {}

    def add(self, item, amount):
        self.counts[item] = self.counts.get(item, 0) + amount

    def remove(self, item, amount):
        if self.counts.get(item, 0) < amount:
            raise ValueError("not enough in stock")
        self.counts[item] -= amount""",
    "edit-json": """Change the port to 9090 and print the whole JSON document again.

{
  "service": "billing",
  "port": 8080,
  "replicas": 3,
  "database": {"engine": "postgres", "pool_size": 20, "timeout_seconds": 30},
  "features": ["invoices", "refunds", "reminders"]
}""",
    "edit-sql": """Rewrite this query so that it returns only the first 10 rows.

SELECT customers.name, SUM(orders.total) AS revenue
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.status = 'shipped'
GROUP BY customers.name
ORDER BY revenue DESC;""",
    "proofread": """Correct the spelling in this text: The night train leaves the harbour station
at a quarter past nine and arives in the capital shortly before dawn. Passengers with bicycles
must reserve a place in the last carriage. Brekfast is served in the dining car from six.""",
    "answer-from-passage": """Passage: The town library opens at eight on weekdays and at ten on
Saturdays. Members may borrow up to twelve books for three weeks. A book can be renewed twice,
unless another member has reserved it. Late books cost twenty cents a day.

Question: What are the rules for borrowing and renewing books?""",
    "summarise": """Summarise this report: On Tuesday morning the payment service stopped answering
for eleven minutes. A certificate on the load balancer had expired overnight. The engineer on call
replaced the certificate and restarted the load balancer. No payments were lost, but about four
hundred were delayed. The team will add an alert thirty days before any certificate expires.""",
    "write-code": "Write a Python function that tells whether a string is a palindrome.",
    "explain": "Why does bread dough rise?",
    "write-email": "Write a short email that asks a colleague to move our meeting to Thursday.",
    "advise": "Give me three tips for keeping houseplants alive in winter.",
    "arithmetic": "A crate holds 24 apples. A shop sells 5 crates. How many apples does it sell?",
}


def record(path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with path.open("w") as trace:
        for name, text in PROMPTS.items():
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}],
                add_generation_prompt=True,
                return_dict=True,
                return_tensors="pt",
            )
            prompt = inputs["input_ids"][0].tolist()
            output = model.generate(**inputs, do_sample=False, max_new_tokens=RESPONSE_TOKENS_MAX)
            response = output[0, len(prompt) :].tolist()
            print(f"--- {name}\n{tokenizer.decode(response)}")
            line = {"id": name, "prompt_token_ids": prompt, "response_token_ids": response}
            trace.write(json.dumps(line, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
