// The traffic that entries have had, and what their users did with the replies.

import * as format from "../lib/format.js";
import { linkTo, muted } from "./basics.js";
import { noted, table } from "./table.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {(rate: api.UserRate | null) => Content} */
const rate = (it) =>
  it ? noted(format.percent(it.rate), `${format.percent(it.lower)} to ${format.percent(it.upper)}`) : format.DASH;

/** @type {(entries: api.EntrySignals[] | undefined) => Content} */
export function signalsTable(entries) {
  if (!entries) return muted("The traffic could not be loaded.");
  if (!entries.length) return muted("There has been no request with a name or a user.");
  return [
    table("Traffic", entries, [
      { title: "Submission", cell: (it) => linkTo("submissions", it.submission_id) },
      { title: "Replies", kind: "number", cell: (it) => format.whole(it.num_replies) },
      { title: "Users", kind: "number", cell: (it) => format.whole(it.num_users) },
      { title: "Fell back", kind: "number", cell: (it) => format.whole(it.num_fallbacks) },
      { title: "Retried", kind: "number", cell: (it) => rate(it.retried) },
      { title: "Went on", kind: "number", cell: (it) => rate(it.continued) },
      { title: "Thumbs up", kind: "number", cell: (it) => rate(it.thumbs_up) },
    ]),
    muted("Each user counts once in a rate and its 95% interval. These signals are not votes, and move no rating."),
  ];
}
