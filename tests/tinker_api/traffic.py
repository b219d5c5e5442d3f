"""A record of what passes through the Tinker SDK, which still reaches the real server."""

from typing import NamedTuple

import tiny


class Token(NamedTuple):
    ids: list[int]
    """The token's context, and then the token."""
    logprob: float


class Traffic:
    def __init__(self, monkeypatch):
        import tinker

        self.replies = []
        """Each prompt that was sampled from, with the future of the server's response."""
        self.sequences = []
        """Each datum of an episode that was sent for a backward pass."""
        sample = tinker.SamplingClient.sample
        forward_backward = tinker.TrainingClient.forward_backward

        def recorded_sample(client, prompt, *arguments):
            response = sample(client, prompt, *arguments)
            self.replies.append((prompt.to_ints(), response))
            return response

        def recorded_forward_backward(client, data, *arguments):
            # The probes at the start of a run send sequences that are no chats.
            self.sequences += [d for d in data if d.model_input.to_ints()[0] == tiny.START]
            return forward_backward(client, data, *arguments)

        monkeypatch.setattr(tinker.SamplingClient, "sample", recorded_sample)
        monkeypatch.setattr(tinker.TrainingClient, "forward_backward", recorded_forward_backward)

    def sampled_tokens(self):
        """The tokens that the server sampled, with its sampler's log-probs, in sorted order."""
        tokens = []
        for prompt, response in self.replies:
            (reply,) = response.result().sequences
            for length, logprob in enumerate(reply.logprobs, start=1):
                tokens.append(Token([*prompt, *reply.tokens[:length]], logprob))
        return sorted(tokens)

    def trained_tokens(self):
        """The tokens with an advantage other than 0, with the trainer's log-probs, sorted."""
        tokens = []
        for datum in self.sequences:
            inputs = datum.model_input.to_ints()
            names = ("target_tokens", "logprobs", "advantages")
            columns = zip(*(datum.loss_fn_inputs[name].data for name in names), strict=True)
            for length, (target, logprob, advantage) in enumerate(columns, start=1):
                if advantage:
                    tokens.append(Token([*inputs[:length], target], logprob))
        return sorted(tokens)
