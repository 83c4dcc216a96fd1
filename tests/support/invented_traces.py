"""Invented passages, and builders of the traces that hold them."""

import copy

ALL = [HESBY, TARNWICK, ORLOP] = [
    "Hesby is a port on the river Aul.",
    "Tarnwick stands on the river Dessel.",
    "Orlop cheese is made in Varn.",
]
NOTES = "\n\n".join(ALL)
Q, A = "Which river flows through Tarnwick?", "The Dessel."
Q2, A2 = "Which river is Hesby on?", "The Aul."


def core(examples):
    return [
        getattr(e, "error", None) or (e.question, [p.text for p in e.passages], e.answer) for e in examples
    ]


CALL = {"name": "search"}


def said(*content, **more):
    return {"role": "assistant", "content": list(content), **more}


def step(kind, given=None, result=None, *children, **more):
    return {"run_type": kind, "inputs": given, "outputs": result, "child_runs": list(children), **more}


def find(query, documents=ALL, *children, **more):
    return step("retriever", {"query": query}, {"documents": list(documents)}, *children, **more)


def llm(prompt, reply, *children, **more):
    given = {"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt}
    return step("llm", given, reply and {"output": reply}, *children, **more)


ANSWER = llm(f"{NOTES}\nQuestion: {Q}", A)


def chat(notes, *turns):
    return [["system", notes], *([("user", "assistant")[n % 2], text] for n, text in enumerate(turns))]


def trace(*steps, asked=None, shown=None):
    "A LangSmith trace of these steps, timed in the order that they are written."
    root, clock = copy.deepcopy(step("chain", asked, shown, *steps)), 0
    waiting = [root]
    while waiting:
        run, clock = waiting.pop(), clock + 1
        run |= {"id": str(clock), "start_time": run.get("start_time", clock)}
        waiting += reversed(run["child_runs"])
    return root
