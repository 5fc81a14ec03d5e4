"""One side of a comparison, in a separate process so that its peak memory can be measured. Loading is never timed."""

import json
import os
import sys
import time
from pathlib import Path

ENCODER, REPLY_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 64


def timed(work, batches, warm_up=True):
    """A warm-up on the start of the first batch keeps each side's first allocations out of its time."""
    if warm_up:
        work(batches[0][:2])
    started = time.perf_counter()
    results = [result for batch in batches for result in work(batch)]
    return {"seconds": time.perf_counter() - started, "results": results}


def our_answers(batches, model):
    from agentmem_compilers.agent.options import AgentOptions
    from agentmem_compilers.agent.setup import open_agent
    from agentmem_stores.sources.questions import Question

    with open_agent(AgentOptions(model=model, max_new_tokens=REPLY_TOKENS, batch_size=32)) as agent:

        def work(texts):
            answers = agent.ask_all([Question.of(text) for text in texts])
            return [(answer.text, answer.new_tokens) for answer in answers]

        return timed(work, batches)


def generated_answers(batches, model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from agentmem_compilers.models.request import DEFAULT_SYSTEM

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def work(texts):
        chats = [[{"role": "system", "content": DEFAULT_SYSTEM}, {"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        rows = stock.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
        counts = ((rows != tokenizer.eos_token_id).sum(dim=1) + 1).clamp(max=rows.shape[1]).tolist()
        return [*zip(map(str.strip, tokenizer.batch_decode(rows, skip_special_tokens=True)), counts, strict=True)]

    with torch.no_grad():
        weights = [weight.flatten() for weight in stock.parameters()]
        reads = [timed(lambda _: [float(weight.sum()) for weight in weights], [[]])["seconds"] for _ in range(5)]
    return timed(work, batches) | {"read_seconds": min(reads)}


def our_facts(batches, folder):
    from agentmem_compilers.facts.routing.build import route_intake
    from agentmem_compilers.facts.routing.intake import read_facts
    from agentmem_compilers.facts.routing.job import Route
    from agentmem_compilers.models.runtime import Runtime
    from agentmem_compilers.models.settings import ModelSettings
    from agentmem_compilers.progress import silent

    with Runtime(ModelSettings(encoder=ENCODER)) as runtime:

        def work(texts):
            (source := Path(folder, "facts.jsonl")).write_text("\n".join(json.dumps({"text": text}) for text in texts))
            job = Route([source], out=Path(folder, str(len(texts))), keep_all=True)
            return [route_intake(read_facts(job, silent), job, runtime).stored]

        return timed(work, batches)


def bare_facts(batches, folder):
    import faiss
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(ENCODER)

    def work(texts):
        vectors = encoder.encode(texts, normalize_embeddings=True)
        (index := faiss.IndexFlatIP(vectors.shape[1])).add(vectors)
        faiss.write_index(index, f"{folder}/index")
        return [index.ntotal]

    return timed(work, batches)


def open_mem0(folder):
    """Open Mem0 with its default store. It builds an LLM client, which `infer=False` then never calls."""
    os.environ |= {"MEM0_TELEMETRY": "False", "MEM0_DIR": folder}
    sys.path.append(os.environ["MEM0_PACKAGES"])
    from mem0 import Memory

    return Memory.from_config(
        {
            "embedder": {"provider": "huggingface", "config": {"model": ENCODER}},
            "vector_store": {"config": {"embedding_model_dims": 384, "path": f"{folder}/vectors", "on_disk": True}},
            "llm": {"provider": "openai", "config": {"api_key": "unused"}},
        }
    )


def mem0_turns(given, folder):
    memory = open_mem0(folder)
    for chat in given["chats"]:
        memory.add(chat["messages"], user_id=chat["scope"], infer=False)
    searches = (memory.search(q["question"], filters={"user_id": q["scope"]}, top_k=30) for q in given["asked"])
    return [[hit["memory"] for hit in found["results"]] for found in searches]


def our_turns(batches, folder, int8=False):
    import agentmem

    memory = agentmem.Memory(f"{folder}/memory", encoder=ENCODER, int8=int8)

    def work(texts):
        return [memory.add([{"role": "user", "content": text} for text in texts], str(len(texts))).new_turns]

    return timed(work, batches)


def our_int8_turns(batches, folder):
    return our_turns(batches, folder, int8=True)


def mem0_facts(batches, folder):
    memory = open_mem0(folder)

    def work(texts):
        messages = [{"role": "user", "content": text} for text in texts]
        return [len(memory.add(messages, user_id=str(len(texts)), infer=False)["results"])]

    return timed(work, batches)


if __name__ == "__main__":
    side, batches, *arguments = sys.argv[1:]
    print(json.dumps(globals()[side](json.loads(Path(batches).read_text()), *arguments)))
