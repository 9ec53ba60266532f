"""Triage support tickets with labels that no model was trained on.

slipway build facebook/bart-large-mnli --name triage
slipway serve
python examples/zero_shot.py [ADDRESS]
"""

import sys

from slipway import Client

TICKETS = [
    "I was charged twice this month. Please refund one of the payments.",
    "The app crashes as soon as I open the camera, and I am furious.",
    "Thanks for the great demo! Could you send a quote for fifty seats?",
]
TASKS = {
    "team": {
        "labels": ["a payment problem", "a software bug", "buying"],
        "prompt": "This is about {}.",
    },
    "mood": ["angry", "neutral", "happy"],
    "asks for": {
        "labels": ["money back", "a fix", "a quote"],
        "prompt": "The writer asks for {}.",
        "multi_label": True,
    },
}

with Client(*sys.argv[1:]) as client:
    client.wait_ready()
    for ticket, answers in zip(TICKETS, client.decide("triage", TICKETS, TASKS), strict=True):
        print(ticket)
        for task, decision in answers.items():
            shown = ", ".join(
                f"{label} ({decision.scores[label]:.2f})" for label in decision.labels
            )
            print(f"  {task}: {shown}")
