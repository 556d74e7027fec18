use gauntlet_proto::v1::{EntrySignals, UserRate};

use super::units::percent;
use super::{or_dash, table};

pub fn table_of(entries: &[EntrySignals]) -> String {
    if entries.is_empty() {
        return "It has had no request with a name or a user.".into();
    }
    let rate = |rate: Option<UserRate>| {
        or_dash(rate, |it| format!("{} ({:.0}-{:.0})", percent(it.rate), 100.0 * it.lower, 100.0 * it.upper))
    };
    let row = |it: &EntrySignals| {
        let [replies, users, fallbacks] =
            [it.num_replies, it.num_users.into(), it.num_fallbacks].map(|count| count.to_string());
        [it.submission_id.clone(), replies, users, fallbacks, rate(it.retried), rate(it.continued), rate(it.thumbs_up)]
    };
    let titles =
        ["Submission", ">Replies", ">Users", ">Fell back", ">Retried (95%)", ">Went on (95%)", ">Thumbs up (95%)"];
    format!("{}\nEach user counts once in a rate. These signals are not votes.", table(titles, entries.iter().map(row)))
}
