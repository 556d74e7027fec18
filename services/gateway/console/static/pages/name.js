import { call, owns } from "../lib/api.js";
import * as format from "../lib/format.js";
import { badge, button, card, fold, heading, link, linkTo, muted, tiles } from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { live } from "../parts/live.js";
import { causeOf, changeForms } from "../parts/naming.js";
import { signalsTable } from "../parts/signals.js";
import { noted, table } from "../parts/table.js";

/** @import { Content } from "../lib/dom.js" */

const SHOWN_CHANGES = 10;

/** A name is still worth showing, and rolling back, while the ranking service is down. */
async function read(/** @type {string} */ id) {
  const name = await call("IntakeService/GetName", { id });
  const submission_ids = name.challengers.map((it) => it.submission_id);
  const [signals, verdict] = await Promise.all([
    call("SignalService/GetSignals", { name: name.id }).catch(() => null),
    submission_ids.length
      ? call("RankingService/GetVerdict", { submission_ids, baseline: name.champion, board: "human" }).catch(() => null)
      : null,
  ]);
  const comparisons = verdict?.comparisons.filter((it) => it.against === name.champion) ?? [];
  return { name, traffic: signals?.entries, comparisons };
}

/** @type {import("../main.js").Page} */
export default async function namePage({ id, platform }) {
  const [errors, cause] = [new Errors(), causeOf(platform)];
  const first = await call("IntakeService/GetName", { id, brief: true });
  const isOwner = owns(platform, first.owner);

  /** @type {(label: string, question: string, act: () => Promise<unknown>, applies?: boolean) => Node} */
  const action = (label, question, act, applies = true) =>
    button(label, () => applies && errors.attempt(async () => confirm(question) && act().then(view.refresh)), {
      "aria-disabled": !applies && "true",
    });

  /** @type {(name: api.StableName, comparisons: api.PairedComparison[]) => Content} */
  const challengers = (name, comparisons) => {
    if (!name.challengers.length) return muted("It has no challenger.");
    /** @type {(challenger: api.Challenger) => Content} */
    const preferred = ({ submission_id }) => {
      const votes = comparisons.find((it) => it.submission_id === submission_id && it.num_voters > 0);
      if (!votes) return format.DASH;
      const interval = `${format.percent(votes.lower)} to ${format.percent(votes.upper)}`;
      return noted(format.percent(votes.win_rate), `${interval}, ${format.counted(votes.num_voters, "voter")}`);
    };
    /** @type {(challenger: api.Challenger) => Content} */
    const takeOut = ({ submission_id }) =>
      action("Take out", `Take ${submission_id} out?`, () =>
        call("IntakeService/UpdateChallengers", { id, remove: [submission_id], cause }),
      );
    return table("Challengers", name.challengers, [
      { title: "Challenger", cell: (it) => linkTo("submissions", it.submission_id) },
      {
        title: "State",
        kind: "wide",
        cell: (it) => (it.waiting_for ? `Waiting for ${it.waiting_for}` : badge("serving")),
      },
      { title: "Preferred to the champion", kind: "number", cell: preferred },
      ...(isOwner ? [{ title: "Change", cell: takeOut }] : []),
    ]);
  };

  /** @type {(data: Awaited<ReturnType<typeof read>>) => Content} */
  const draw = ({ name, traffic, comparisons }) => {
    const { champion, previous } = name;
    const rollBack = () => call("IntakeService/Rollback", { id, from: champion, cause });
    const remove = () => call("IntakeService/DeleteName", { id }).then(() => location.assign("/console/names"));
    const isContested = name.challengers.some((it) => !it.waiting_for);
    return [
      heading(name.id, {
        above: link("/names", "Names"),
        below: `Owned by ${name.owner || "admins"} · ${format.time(name.create_time)}`,
        actions: [
          isContested && link(`/arena?name=${encodeURIComponent(name.id)}`, "Vote on it", { class: "button" }),
          isOwner && [
            action("Roll back", `Send ${name.id}'s users back to ${previous}?`, rollBack, !!previous),
            button(
              "Delete",
              () =>
                errors.attempt(async () => confirm(`Every request for ${name.id} will fail. Delete it?`) && remove()),
              { class: "danger" },
            ),
          ],
        ],
      }),
      errors.element,
      tiles([
        ["Champion", linkTo("submissions", champion)],
        ["Rolls back to", previous ? linkTo("submissions", previous) : format.DASH],
        ["Challengers' share of users", format.percent(name.challenger_share ?? 0.1)],
        ["Automatic promotion", name.auto_promote ? "On" : "Off"],
      ]),
      card("Challengers", challengers(name, comparisons)),
      card("Traffic", signalsTable(traffic)),
      card("History", history(name)),
    ];
  };

  const view = await live(
    () => read(id),
    draw,
    ({ name }) => name.challengers.some((it) => it.waiting_for),
  );
  return [view.element, isOwner && (await changeForms(first, platform, view.refresh))];
}

/** @type {(name: api.StableName) => Content} */
function history(name) {
  /** @type {(label: string, changes: api.NameChange[]) => Node} */
  const rows = (label, changes) =>
    table(label, changes, [
      { title: "Time", cell: (it) => format.time(it.time) },
      { title: "Champion", cell: (it) => linkTo("submissions", it.champion) },
      { title: "Change", kind: "wide", cell: (it) => it.summary || (it.rollback ? "rollback" : "promotion") },
      { title: "Cause", kind: "prose", cell: (it) => it.cause },
    ]);
  const latest = name.history.toReversed();
  const earlier = latest.splice(SHOWN_CHANGES);
  return [
    rows("History", latest),
    earlier.length > 0 &&
      fold("earlier", format.counted(earlier.length, "earlier change"), rows("Earlier changes", earlier)),
  ];
}
