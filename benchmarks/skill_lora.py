"""How long a compiled skill and a PEFT LoRA take to match the text's adherence, from the same teacher's replies."""

import time
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional

from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.training.loop import TrainingPlan, train
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.inputs import InputReader
from agentmem_compilers.skill.job import CompileSkill
from agentmem_compilers.skill.model.reader import Reader, SkillHooks, random_reader, reader_layers
from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_compilers.skill.training.distillation import prepare_examples
from agentmem_compilers.skill.training.fit import SkillTrainer, fit
from agentmem_compilers.skill.training.sizes import Size, SkillWeights
from agentmem_compilers.skill.training.students import SlotStudent
from agentmem_compilers.skill.training.text_course import TextCourse
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.skill_file import SLOTS
from benchmarks import skill_data
from benchmarks.skill_bytes import ATTENTION_LORA

STEPS, SHARE_OF_TEXT = (5, 10, 20, 40, 80, 160), 0.9
OUR_RATES, LORA_RATES = (0.1, 0.5), (2e-4, 1e-3)  # a usual rate and five times that; the faster run counts


def race(bench, name):
    """Each method trains from the start for more and more steps, until it is followed nearly as often as the text."""
    job = CompileSkill(skill_data.SKILLS / name, out=bench.out / "unused", form="compiled")
    inputs, questions = InputReader(job, silent).skills()[0], skill_data.held_out(name, bench.data)
    asked = [Request.of(question.messages) for question in questions]
    with Runtime(ModelSettings(bench.model, dtype=bench.dtype), training=True) as runtime:
        decoder = runtime.decoder
        reader = Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)
        size = Size(SLOTS)
        whole, course = _timed(TextCourse, SkillTrainer(runtime, reader), KeySpace(runtime, False), inputs)
        recipe, (objective,) = course.recipe, course.new_lesson(size).objectives
        teacher_outputs = [example.teacher_output for example in course.examples]
        scoring = _timed(
            prepare_examples, decoder, reader.first_layer, teacher_outputs, 2 * recipe.batch_size, "", silent
        )[0]

        def followed(requests):
            replies = runtime.writer.write(requests, Decoding(recipe.reply_tokens))
            return fmean(
                question.is_followed_by(reply.text) for question, reply in zip(questions, replies, strict=True)
            )

        def ours(rate, plan):
            student = SlotStudent(decoder, reader, SkillWeights.initial(decoder, size, 0).memory)
            seconds = _timed(fit, [(student, objective)], plan, rate, silent)[0]
            hook = SkillHooks(decoder, reader).hook(student.weights().as_stored().memory, asked[0].system)
            return scoring + seconds, followed([replace(request, hooks=(hook,)) for request in asked])

        def lora(rate, plan):
            seconds, adapted = _timed(_fit_lora, decoder, objective, plan, rate)
            decoder.forget_prefixes()
            share = followed(asked)
            adapted.unload()
            decoder.forget_prefixes()
            return seconds, share

        text = followed([replace(request, system=with_text(request.system, inputs.source.body)) for request in asked])
        methods = {f"compiled at {rate:g}": partial(ours, rate) for rate in OUR_RATES[::-1]}
        methods |= {f"LoRA at {rate:g}": partial(lora, rate) for rate in LORA_RATES[::-1]}
        runs = {method: [] for method in methods}
        for steps in STEPS:
            for method, run in methods.items():
                rivals = [history for other, history in runs.items() if other[0] == method[0]]
                if not any(history and history[-1]["reached"] for history in rivals):
                    seconds, share = run(TrainingPlan(key := f"race {time.time_ns()}", method, steps))
                    Cache(CHECKPOINTS).remove(key)
                    reached = share >= SHARE_OF_TEXT * text
                    runs[method].append({"steps": steps, "seconds": seconds, "followed": share, "reached": reached})
    return {"questions": len(questions), "text": text, "teacher_seconds": whole - scoring, "runs": runs}


def _fit_lora(decoder, objective, plan, rate):
    """Train with cross-entropy on the reply's tokens. As for a memory, the output head runs on those tokens alone."""
    torch.manual_seed(0)
    adapted = get_peft_model(decoder.model, LoraConfig(**ATTENTION_LORA))
    weights = torch.nn.ParameterList(parameter for parameter in adapted.parameters() if parameter.requires_grad)

    def loss_of_batch(number):
        teacher_outputs = [example.teacher_output for example in objective.batch(number)]
        tokens, mask = decoder.pad(
            [decoder.prompt(output.request).tokens + output.reply[:-1] for output in teacher_outputs], "right"
        )
        hidden = decoder.model.get_decoder()(tokens, mask, use_cache=False).last_hidden_state
        ends = mask.sum(dim=1).tolist()
        states = torch.cat(
            [row[end - len(output.reply) : end] for row, end, output in zip(hidden, ends, teacher_outputs, strict=True)]
        )
        return functional.cross_entropy(
            decoder.logits(states), tokens.new_tensor([token for output in teacher_outputs for token in output.reply])
        )

    train(weights, torch.optim.AdamW(weights, lr=rate), loss_of_batch, plan)
    return adapted


def _timed(function, *arguments, **options):
    started, result = time.perf_counter(), function(*arguments, **options)
    return time.perf_counter() - started, result
