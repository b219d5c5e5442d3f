"""Episodes with pictures, scripted or sampled, and their log-probs."""

import numpy as np

from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.chat.token_history import TokenHistory
from grpohub.rollout.model_policies import build_chat
from grpohub.types.message_parser import parse_observation
from grpohub.types.messages import Message
from grpohub.types.sampling import Request
from grpohub.types.tokens import Sample
from vision import picture, user

TURNS = [
    user(picture(0, 40, 24), "What is this?"),
    user("And", picture(1, 16, 56), "or", picture(2, 24, 24), "then?"),
    {"role": "user", "content": "Sure?"},
]
OTHER_PICTURES = [user(picture(3, 40, 24), "What is this?"), *TURNS[1:]]
OTHER_LATER_PICTURE = [TURNS[0], user("And", picture(4, 16, 56), "or", picture(2, 24, 24), "then?")]
TEXT_ONLY = [{"role": "user", "content": "What is this?"}]


class Conversation:
    def __init__(self, policy):
        self.chat = build_chat(None, policy.tokenizer, policy.end_ids, {}, policy.images)
        self.tokens = TokenHistory(self.chat, ())
        self.messages = []

    def prompt(self, turn):
        self.messages += parse_observation([turn])
        return self.tokens.prompt(self.messages)

    def add(self, completion):
        self.messages.append(Message.of("assistant", self.tokens.add_completion(completion).text))


def scripted(policy, turns, reply="hello", advantage=1.0):
    conversation = Conversation(policy)
    for turn in turns:
        conversation.prompt(turn)
        conversation.add(conversation.tokens.tokenize_reply(Message.of("assistant", reply)))
    return Sample(conversation.tokens.branches, advantage)


def sampled(policy, sampler, episodes, max_tokens=6):
    """Run the episodes side by side, so that a later turn finds the earlier ones in the cache."""
    conversations = [Conversation(policy) for _ in episodes]
    for number in range(max(map(len, episodes))):
        pairs = zip(conversations, episodes, strict=True)
        running = [(c, e[number]) for c, e in pairs if number < len(e)]
        requests = [
            Request(c.prompt(turn), max_tokens, 1.0, 100 * number + seed, c.chat.stop_ids)
            for seed, (c, turn) in enumerate(running)
        ]
        for (conversation, _), completion in zip(running, sampler.sample(requests), strict=True):
            conversation.add(completion)
    return [Sample(conversation.tokens.branches, 1.0) for conversation in conversations]


def trainer_logprobs(policy, samples, tree=True):
    return LogprobRunner(policy.network, 1.0, 4096, tree).logprobs([samples])[0]


def sampler_kl(policy, samples):
    ratios = np.concatenate(trainer_logprobs(policy, samples))
    ratios -= np.concatenate([sample.logprobs for sample in samples])
    return (np.expm1(ratios) - ratios).max()
