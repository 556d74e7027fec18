#!/usr/bin/env python3
"""A chat product in a terminal. It calls a stable name, and tells Gauntlet what its user thinks of the replies.

pip install openai
python examples/chat-product/chat.py chat --user ann

On a platform with keys, put a voter's key in GAUNTLET_API_KEY.
"""

import argparse
import os
import random
from dataclasses import dataclass, field

import openai
from openai.types.chat import ChatCompletionMessageParam

CHOICES: dict[str, int | str] = {"a": 0, "b": 1, "tie": "tie", "neither": "both_bad"}
COMMANDS = {"/up": "thumb_up", "/down": "thumb_down", "/retry": "retry"}


@dataclass
class Chat:
    client: openai.OpenAI
    model: str
    user: str
    battle_share: float
    messages: list[ChatCompletionMessageParam] = field(default_factory=list)
    # The id of the last reply, unless that was a battle, which takes a vote and no signal.
    reply_id: str | None = None

    def take(self, line: str) -> None:
        if not line.startswith("/"):
            self.signal("continued")
            self.answer([*self.messages, {"role": "user", "content": line}])
        elif line in COMMANDS and self.messages:
            self.signal(COMMANDS[line])
            if line == "/retry":
                self.answer(self.messages[:-1])
        else:
            print(f"After a reply, you can type {', '.join(COMMANDS)}.")

    def answer(self, messages: list[ChatCompletionMessageParam]) -> None:
        completion = self.client.chat.completions.create(
            model=self.model,
            messages=messages,
            user=self.user,
            extra_body={"battle": random.random() < self.battle_share},
        )
        replies = [choice.message.content or "" for choice in completion.choices]
        # A name with no challenger gives one reply, even if a battle was asked for.
        if len(replies) == 2:
            reply, self.reply_id = self.vote(completion.id, replies), None
        else:
            reply, self.reply_id = replies[0], completion.id
            print(f"bot> {reply}")
        self.messages = [*messages, {"role": "assistant", "content": reply}]

    def vote(self, battle_id: str, replies: list[str]) -> str:
        """Returns the reply from which the conversation goes on."""
        print(f"a> {replies[0]}\nb> {replies[1]}")
        choice = CHOICES.get(input(f"Which is better ({', '.join(CHOICES)}, or Enter to skip)? ").strip().lower())
        if choice is not None:
            self.report(reply_id=battle_id, choice=choice)
        return replies[choice == 1]

    def signal(self, signal: str) -> None:
        if self.reply_id:
            self.report(reply_id=self.reply_id, signal=signal)

    def report(self, **feedback: int | str) -> None:
        """Lost feedback must not cost the user their conversation."""
        try:
            self.client.post("/feedback", body={"user": self.user, **feedback}, cast_to=object)
        except openai.APIError as error:
            print(f"The feedback was not stored: {error.message}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a stable name, as made by `gauntlet promote ID --as NAME`")
    parser.add_argument("--user", required=True, help="your product's own id for this user")
    parser.add_argument("--url", default="http://127.0.0.1:7070/v1")
    parser.add_argument("--battle-share", type=float, default=0.2, help="how often to ask for two replies")
    args = parser.parse_args()
    client = openai.OpenAI(base_url=args.url, api_key=os.environ.get("GAUNTLET_API_KEY", "none"))
    chat = Chat(client, args.name, args.user, args.battle_share)
    print(f"Say something, or type {', '.join(COMMANDS)}. Ctrl-D ends the chat.")
    while True:
        try:
            if line := input("you> ").strip():
                chat.take(line)
        except openai.APIError as error:
            print(f"There was no reply: {error.message}")
        except (EOFError, KeyboardInterrupt):
            return


if __name__ == "__main__":
    main()
