"""The forward pass against transformers in float32."""

import random

import pytest
import torch

from tests.support.checkpoints import real_checkpoint
from tests.support.driver import Driver
from tests.support.references import assert_agrees, assert_within
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

REAL_TOLERANCES = {torch.float32: 0.05, torch.bfloat16: 0.5}


TINY_VARIANTS = {
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "attention bias": {"attention_bias": True},
    "sharded": {"max_shard_size": "100KB"},
    "float16": {"dtype": torch.float16, "tie_word_embeddings": True},
    "float32": {"dtype": torch.float32, "attention_bias": True},
    "theta and eps": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rms_norm_eps": 0.1},
    "odd sizes": {"hidden_size": 70, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 24},
}


@pytest.mark.parametrize("variant", TINY_VARIANTS)
@pytest.mark.cases_without_gpu(0)  # tests/server/test_triton.py has one
def test_tiny_checkpoints(kernels, tmp_path, variant):
    folder = write_tiny_llama(tmp_path, **TINY_VARIANTS[variant])
    driver = Driver(kernels, folder)
    for length in (1, 300):
        prompt = random.Random(length).choices(range(300), k=length)
        assert_agrees(folder, prompt, driver.generate(prompt, 10), kernels.activation_dtype)


def harbour_log(sentences):
    chance = random.Random(0)
    people = ["The harbour master", "An old fisherman", "Captain Okafor", "Her nephew", "A customs officer"]
    deeds = ["counted", "repaired", "sold", "argued about", "unloaded", "painted", "went looking for"]
    things = ["crates of lemons", "torn nets", "barrels of tar", "brass lanterns", "rowing boats"]
    times = ["before dawn", "while the fog lifted", "after the storm had passed", "as the tide turned"]
    return " ".join(
        f"{chance.choice(people)} {chance.choice(deeds)} {chance.randint(2, 90)} {chance.choice(things)} "
        f"{chance.choice(times)}."
        for _ in range(sentences)
    )


@pytest.mark.cases_without_gpu(0)
class TestRealCheckpoint:
    @pytest.fixture(scope="class")
    @staticmethod
    def real(kernels):
        from transformers import AutoTokenizer

        folder = real_checkpoint()
        driver = Driver(kernels, folder, context=4352, slots=1)
        return driver, folder, AutoTokenizer.from_pretrained(folder)

    @staticmethod
    def assert_answer_agrees(real, question, count):
        driver, folder, tokenizer = real
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        bound = REAL_TOLERANCES[driver.runner.kernels.activation_dtype]
        assert_within(folder, prompt, driver.generate(prompt, count), bound)
        return prompt

    @pytest.mark.parametrize(
        "question",
        [
            "What is the capital of France?",
            "Write a Python function that reverses a list.",
            "Why is 天空 blue? 🙂",
        ],
        ids=["fact", "code", "unicode"],
    )
    def test_short_prompts(self, real, question):
        self.assert_answer_agrees(real, question, 32)

    @pytest.mark.thorough
    def test_4000_tokens_of_context(self, real):
        prompt = self.assert_answer_agrees(real, f"{harbour_log(280)}\n\nSummarise this log.", 32)
        assert len(prompt) >= 4000
