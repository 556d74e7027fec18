"""Write a long history straight into a stopped platform's tables, for scale.py."""

import math
import random
import sqlite3
import struct
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type Row = dict[str, str | bytes | int]

DAY = 24 * 3600
YEARS = 2
JUDGED_BATTLES = 30
DEVELOPERS = 200
VOTES_OF_A_VOTER = 20
# In log-odds: how far contemporaries differ either way, and what the last entries have gained on the first.
SPREAD, PROGRESS = 0.7, 3.0
LEFT, RIGHT, TIE, VOID = 1, 2, 3, 4
TORN_DOWN = 3
WORDS = "the a you I it so ship storm quiet laughs maybe tomorrow remember kitchen **never** why".split()


@dataclass
class Database:
    folder: Path
    url: str | None

    def value(self, service: str, query: str) -> str:
        if self.url:
            return subprocess.check_output(["psql", "-AtX", self.url, "-c", query], text=True).strip()
        with closing(sqlite3.connect(self.folder / f"{service}.sqlite")) as database:
            return str(database.execute(query).fetchone()[0])

    def insert(self, service: str, table: str, rows: Iterator[Row]) -> None:
        first = next(rows)
        columns = ", ".join(first)
        values = (tuple(row.values()) for part in ([first], rows) for row in part)
        if self.url:
            self.copy(f"COPY {table} ({columns}) FROM STDIN", values)
            self.value(service, f"VACUUM ANALYZE {table}")
            return
        with closing(sqlite3.connect(self.folder / f"{service}.sqlite")) as database, database:
            database.execute("PRAGMA cache_size = -500000")
            database.executemany(f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(first))})", values)

    def copy(self, statement: str, rows: Iterable[Iterable[object]]) -> None:
        with subprocess.Popen(
            ["psql", "-qX", str(self.url), "-c", statement], stdin=subprocess.PIPE, text=True
        ) as psql:
            assert psql.stdin
            for row in rows:
                cells = (rf"\\x{cell.hex()}" if isinstance(cell, bytes) else str(cell) for cell in row)
                psql.stdin.write("\t".join(cells) + "\n")
        if psql.returncode != 0:
            raise RuntimeError(f"{statement} failed")


class History:
    """Each newcomer takes a seat at random and meets those in the others. One entry keeps its seat throughout."""

    def __init__(self, live: list[str], submissions: int, message: Callable[..., Any]) -> None:
        self.random, self.message, self.live = random.Random(1), message, live
        self.retired = [f"past-{number // 5}_v{number % 5 + 1}" for number in range(submissions - len(live))]
        self.strengths = {name: PROGRESS for name in live} | {
            name: PROGRESS * place / submissions + self.random.uniform(-SPREAD, SPREAD)
            for place, name in enumerate(self.retired)
        }
        self.texts = [" ".join(self.random.choices(WORDS, k=self.random.randint(15, 60))) for _ in range(1000)]

    def seconds(self, share: float) -> int:
        return int(time.time() - 2 * DAY - (1 - share) * YEARS * 365 * DAY)

    def submissions(self, real: Any, changes: int) -> Iterator[Row]:  # noqa: ANN401
        """Copies of a real record, with ten flagged replies."""
        del real.safety.flagged[:]
        for text in self.texts[:10]:
            real.safety.flagged.add(message=text, reply=text, label="toxic", probability=0.9)
        real.status = real.status_changes.add(status=TORN_DOWN, cause="its grace period ended").status
        for place, name in enumerate(self.retired):
            real.id, real.spec.name = name, name.partition("_")[0]
            real.spec.developer, real.spec.model_group = f"developer-{place // 5 % DEVELOPERS}", real.spec.name
            real.create_time.seconds = self.seconds(place / len(self.retired))
            record = real.SerializeToString()
            row: Row = {"id": name, "name": real.spec.name, "status": real.status, "submission": record}
            yield row | {"traceparent": "", "revision": 1, "changed": changes + 1 + place}

    def pairs(self, count: int) -> Iterator[list[str]]:
        chance, seats = random.Random(2), [self.live[0], *self.retired[: len(self.live) - 1]]
        free = list(range(1, len(seats)))
        arrivals = [*self.retired, *self.live[1:]]
        for place, newcomer in enumerate(arrivals):
            seat = place + 1 if place + 1 < len(seats) else chance.choice(free)
            seats[seat] = newcomer
            if newcomer in self.live:
                free.remove(seat)
            for battle in range(count * (place + 1) // len(arrivals) - count * place // len(arrivals)):
                # The first is the newcomer's, so that every entry has a vote.
                yield self.random.sample(seats, 2) if battle else [newcomer, seats[seat - 1]]

    def battles(self, count: int, judge: str = "") -> Iterator[Row]:
        for number, (left, right) in enumerate(self.pairs(count)):
            beyond = self.random.random() - 1 / (1 + math.exp(self.strengths[right] - self.strengths[left]))
            outcome = TIE if abs(beyond) < 0.05 else LEFT if beyond < 0 else RIGHT
            name, seconds = self.random.randbytes(16).hex(), self.seconds(number / count)
            asked, first, second = self.random.choices(self.texts, k=3)
            battle = self.message("Battle", id=name, judge=judge, outcome=outcome, time={"seconds": seconds})
            battle.last_turn.sender, battle.last_turn.message = "User", asked
            battle.left.submission_id, battle.left.reply = left, first
            battle.right.submission_id, battle.right.reply = right, second
            # A voter's votes fall within a hundredth of the history, and so on many pairs.
            user = "" if judge else str((number + self.random.randrange(count // 100 + 1)) // VOTES_OF_A_VOTER)
            if user:
                battle.voter.id = battle.voter.user = user
            bold = first.count("**") // 2, second.count("**") // 2
            length = (len(first) - len(second)) / (len(first) + len(second))
            yield {
                "id": name,
                "judge": judge,
                "conversation_set": "",
                "conversation": number % 48 if judge else 0,
                "left_id": left,
                "right_id": right,
                "left_failed": False,
                "right_failed": False,
                "outcome": outcome,
                "left_out": False,
                "has_feedback": False,
                "style": struct.pack("<4f", length, 0, 0, (bold[0] - bold[1]) / max(sum(bold), 1)),
                "voter": user,
                "voter_key": "",
                "voter_user": user,
                "created_at": seconds * 1000,
                "battle": battle.SerializeToString(),
            }

    def write(self, database: Database, real: Any, votes: int) -> None:  # noqa: ANN401
        changes = int(database.value("intake", "SELECT MAX(changed) FROM submissions"))
        database.insert("intake", "submissions", self.submissions(real, changes))
        judge = database.value("ranking", "SELECT MAX(judge) FROM judge_votes")
        judged = len(self.retired) * JUDGED_BATTLES // 2
        database.insert("ranking", "judge_votes", self.battles(judged, judge))
        state = self.random.getstate()
        database.insert("ranking", "human_votes", self.battles(votes))
        # The same battles, as they are left once their day has passed.
        self.random.setstate(state)
        lapsed: Row = {"outcome": VOID, "battle": b""}
        database.insert("ranking", "human_battles", (row | lapsed for row in self.battles(votes)))
