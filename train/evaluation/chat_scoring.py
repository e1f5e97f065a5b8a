"""Put a group of questions to a chat model, and mark its answers.

Rounding depends on which questions share a batch, and can turn a close call. So a task is cut into the same groups
whatever the number of ranks, and each group is answered on its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch

from evaluation import execution, scoring
from evaluation.chat_tasks import ChatTask, ChoiceQuestion, CodeQuestion, NumberQuestion, Question, final_number
from inference.conversation import ChatFormat, plain_message, readable
from inference.decoding import Decoder, Reply
from train_gpt import GPT

REPLY_TOKENS = 512
REPLIES_AT_ONCE = 32
CHOICES_IN_A_GROUP = 256


class Answer(TypedDict):
    reply: str
    correct: bool
    cropped: bool  # the model's context had no room for all of the question, or of the reply


def groups_of(task: ChatTask, answered: int, replies_at_once: int | None) -> list[Sequence[Question]]:
    """The questions after those that are answered already."""
    size = replies_at_once or REPLIES_AT_ONCE
    if task.is_multiple_choice:
        size = CHOICES_IN_A_GROUP
    return [task.questions[first : first + size] for first in range(answered, len(task.questions), size)]


def score_of(task: ChatTask, answers: Sequence[Answer]) -> dict[str, Any]:
    """The task's entry in eval.json."""
    correct = sum(answer["correct"] for answer in answers)
    accuracy = correct / len(answers)
    return {
        "correct": correct,
        "count": len(answers),
        "accuracy": accuracy,
        "centered": task.centered(accuracy),
        "cropped": sum(answer["cropped"] for answer in answers),
        "whole": task.is_whole,
        "own": task.is_own,
        "sha256": task.sha256,
    }


class ChatScorer:
    def __init__(self, model: GPT, chat_format: ChatFormat, batch_tokens: int, tick: Callable[[], None]) -> None:
        """`tick` is called often, to show that the work goes on."""
        self.model = model
        self.format = chat_format
        self.batch_tokens = batch_tokens
        self.tick = tick

    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.format.bos)

    @functools.cached_property
    def scorer(self) -> scoring.RunScorer:
        with torch.no_grad():
            return scoring.RunScorer(self.model, self.format.bos)

    def prompt(self, question: Question) -> list[int]:
        return self.format.prompt([plain_message("user", question.message)])

    def choose(self, questions: Sequence[ChoiceQuestion]) -> list[Answer]:
        """Of one-token answers to one prompt, that with the lowest loss has the highest logit."""
        prompts = [self.prompt(question) for question in questions]
        longest = self.scorer.context
        if max(map(len, prompts)) >= longest:  # only then is the model probed for longer ones
            longest = self.scorer.longest_prompt

        items = []
        for question, prompt in zip(questions, prompts, strict=True):
            letters = [self.format.encode(letter) for letter in question.letters]
            kept = prompt[max(map(len, letters)) - longest :]  # a prompt that is too long keeps its end
            start = len(kept) + scoring.common_start(letters)  # a tokenizer may put a space before each letter
            items.append([scoring.Prompt((*kept, *letter), start) for letter in letters])
        scores = scoring.score_items(self.scorer, items, self.batch_tokens, lambda _: self.tick())

        answers = []
        for question, prompt, item, its_scores in zip(questions, prompts, items, scores, strict=True):
            losses = [score.mean_loss for score in its_scores]
            letter = question.letters[losses.index(min(losses))]
            is_cropped = list(item[0].tokens[: len(prompt)]) != prompt
            answers.append(Answer(reply=letter, correct=letter == question.answer, cropped=is_cropped))
        return answers

    def is_right(self, question: Question, reply: str) -> bool:
        self.tick()
        if isinstance(question, CodeQuestion):
            return execution.passes(question.program(reply))
        assert isinstance(question, NumberQuestion)
        return final_number(reply) == question.answer

    def write(self, questions: Sequence[Question]) -> list[Answer]:
        """Decoding is greedy. A reply is marked as it stands when it reaches a limit."""
        replies = [Reply(self.format, self.prompt(question), REPLY_TOKENS) for question in questions]
        for _ in self.decoder.steps(replies):
            self.tick()
        answers = []
        for question, reply in zip(questions, replies, strict=True):
            text = readable(reply.parts())
            answers.append(Answer(reply=text, correct=self.is_right(question, text), cropped=not reply.is_finished))
        return answers

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """The questions are all of one form."""
        with_choices = [question for question in questions if isinstance(question, ChoiceQuestion)]
        return self.choose(with_choices) if with_choices else self.write(questions)
