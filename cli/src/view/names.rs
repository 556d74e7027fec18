use gauntlet_proto::v1::{Challenger, NameChange, PairedComparison, StableName};

use super::units::{percent, time, whole_percent};
use super::{or_dash, table};

pub fn summary(StableName { id, champion, previous, .. }: &StableName) -> String {
    match previous.as_str() {
        "" => format!("{id} points to {champion}"),
        previous => format!("{id} points to {champion}, and would roll back to {previous}"),
    }
}

pub fn challengers(name: &StableName, comparisons: &[PairedComparison]) -> String {
    let row = |challenger: &Challenger| {
        let state =
            if challenger.is_serving() { "serving".into() } else { format!("waiting for {}", challenger.waiting_for) };
        let votes = comparisons.iter().find(|it| it.submission_id == challenger.submission_id && it.num_voters > 0);
        let preferred = or_dash(votes, |it| format!("{} ({})", whole_percent(it.win_rate), it.interval()));
        [challenger.submission_id.clone(), state, votes.map_or(0, |it| it.num_voters).to_string(), preferred]
    };
    let rows =
        table(["Challenger", "State", ">Voters", ">Preferred to the champion (95%)"], name.challengers.iter().map(row));
    format!(
        "{}\nChallengers get {} of users, and {} s to answer. Automatic promotion is {}.",
        if name.challengers.is_empty() { "It has no challenger." } else { &rows },
        percent(name.share()),
        name.deadline().as_secs(),
        if name.auto_promote { "on" } else { "off" }
    )
}

pub fn history(name: &StableName) -> String {
    let row = |change: &NameChange| {
        let what = match change.summary.as_str() {
            "" if change.rollback => "rollback",
            "" => "promotion",
            summary => summary,
        };
        [time(change.time), change.champion.clone(), what.into(), change.cause.clone()]
    };
    table(["Time", "Champion", "Change", "Cause"], name.history.iter().map(row))
}

pub fn list(names: &[StableName]) -> String {
    if names.is_empty() {
        return "There are no names. Make one with `gauntlet promote ID --as NAME`.".into();
    }
    let or = |text: &str, otherwise: &str| if text.is_empty() { otherwise.to_owned() } else { text.to_owned() };
    let row = |it: &StableName| {
        [
            it.id.clone(),
            it.champion.clone(),
            or(&it.previous, "-"),
            it.challengers.len().to_string(),
            or(&it.owner, "admins"),
        ]
    };
    table(["Name", "Champion", "Rolls back to", ">Challengers", "Owner"], names.iter().map(row))
}
