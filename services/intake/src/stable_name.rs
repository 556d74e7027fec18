//! How a stable name's record changes. Nothing here does I/O.

use std::mem::{replace, take};
use std::time::SystemTime;

use gauntlet_proto::v1::{Challenger, ChallengerDecision, NameChange, StableName, UpdateChallengersRequest};
use gauntlet_requests::{Invalid, in_range};
use gauntlet_spine::names::is_submission_id;

use crate::spec::{MAX_NAME_BYTES, is_name_letter};

const MAX_HISTORY: usize = 1000;
const MAX_EARLIER: usize = 100;
pub const MAX_CHALLENGERS: usize = 8;
const FIRST_REVIEW: &str = "its first review";

/// Returns the name as it is stored.
pub fn checked(name: &str) -> Result<String, Invalid> {
    let name = name.to_ascii_lowercase();
    if name.len() > MAX_NAME_BYTES || !name.chars().all(is_name_letter) || !name.starts_with(char::is_alphanumeric) {
        let letters = "letters, digits, dots, dashes and underscores, and begin with a letter or a digit";
        Err(Invalid(format!("id: a name must be up to {MAX_NAME_BYTES} {letters}")))
    } else if is_submission_id(&name) {
        Err(Invalid(format!("id: {name} ends as a submission's id does, which a name may not")))
    } else {
        Ok(name)
    }
}

pub fn promote(name: &mut StableName, submission_id: &str, cause: String) {
    let displaced = replace(&mut name.previous, replace(&mut name.champion, submission_id.into()));
    name.earlier.extend(Some(displaced).filter(|id| !id.is_empty()));
    // A submission has one place in the line, so that rollbacks never come round to it again.
    name.earlier.retain(|id| id != submission_id);
    keep_latest(&mut name.earlier, MAX_EARLIER);
    change_champion(name, false, cause);
}

/// Earlier champions that are no longer live are passed over, since nothing kept them from retiring.
pub fn roll_back(name: &mut StableName, is_live: impl Fn(&str) -> bool, cause: String) {
    name.champion = take(&mut name.previous);
    name.earlier.retain(|id| is_live(id));
    name.previous = name.earlier.pop().unwrap_or_default();
    change_champion(name, true, cause);
    // The votes that led to the promotion still stand, and would soon undo the rollback.
    if take(&mut name.auto_promote) {
        let (summary, cause) = ("automatic promotion is off".into(), "the rollback".into());
        record(name, NameChange { summary, cause, ..NameChange::default() });
    }
}

/// The challengers that remain have yet to be compared with the new champion.
fn change_champion(name: &mut StableName, rollback: bool, cause: String) {
    name.challengers.retain(|challenger| challenger.submission_id != name.champion);
    name.challengers.iter_mut().for_each(|challenger| challenger.waiting_for = FIRST_REVIEW.into());
    record(name, NameChange { rollback, cause, ..NameChange::default() });
}

pub fn update_challengers(name: &mut StableName, request: &UpdateChallengersRequest) -> Result<(), Invalid> {
    let (before, mut changes) = (name.clone(), Vec::new());
    for id in &request.remove {
        changes.push(take_out(name, id).ok_or_else(|| Invalid(format!("remove: {id:.100} is not a challenger")))?);
    }
    for id in &request.add {
        if *id == name.champion {
            return Err(Invalid(format!("add: {id} is the champion")));
        } else if name.challengers.iter().all(|challenger| challenger.submission_id != *id) {
            name.challengers.push(Challenger { submission_id: id.clone(), waiting_for: FIRST_REVIEW.into() });
            changes.push(format!("{id} became a challenger"));
        }
    }
    in_range("add: number of challengers", name.challengers.len(), 0..=MAX_CHALLENGERS)?;
    name.challenger_share =
        Some(in_range("challenger_share", request.challenger_share.unwrap_or(name.share()), 0.0..=1.0)?);
    let deadline = request.challenger_deadline_seconds.unwrap_or(name.deadline().as_secs() as u32);
    name.challenger_deadline_seconds = Some(in_range("challenger_deadline_seconds", deadline, 1..=600)?);
    name.auto_promote = request.auto_promote.unwrap_or(name.auto_promote);

    let percent = (name.share() * 1e4).round() / 100.0;
    changes.extend((name.share() != before.share()).then(|| format!("challengers get {percent}% of users")));
    changes.extend((name.deadline() != before.deadline()).then(|| format!("challengers have {deadline} s to answer")));
    let state = if name.auto_promote { "on" } else { "off" };
    changes.extend((name.auto_promote != before.auto_promote).then(|| format!("automatic promotion is {state}")));
    if !changes.is_empty() {
        record(name, NameChange { summary: changes.join(", "), cause: request.cause.clone(), ..NameChange::default() });
    }
    Ok(())
}

pub fn settle(name: &mut StableName, id: &str, decision: ChallengerDecision, cause: String) {
    let Some(challenger) = name.challengers.iter_mut().find(|challenger| challenger.submission_id == id) else {
        return;
    };
    let summary = match (decision, challenger.is_serving()) {
        (ChallengerDecision::Promote, true) if name.auto_promote => return promote(name, id, cause),
        (ChallengerDecision::Remove, _) => take_out(name, id),
        (ChallengerDecision::Serve, false) => {
            challenger.waiting_for.clear();
            Some(format!("{id} began to serve"))
        }
        (ChallengerDecision::Wait, was_serving) => {
            challenger.waiting_for.clone_from(&cause);
            was_serving.then(|| format!("{id} went back to waiting"))
        }
        _ => None,
    };
    if let Some(summary) = summary {
        record(name, NameChange { summary, cause, ..NameChange::default() });
    }
}

/// Returns what changed, if the submission was a challenger.
fn take_out(name: &mut StableName, id: &str) -> Option<String> {
    name.challengers.remove(name.challengers.iter().position(|challenger| challenger.submission_id == id)?);
    Some(format!("{id} was taken out"))
}

fn record(name: &mut StableName, change: NameChange) {
    let time = Some(SystemTime::now().into());
    name.create_time = name.create_time.or(time);
    name.history.push(NameChange { champion: name.champion.clone(), time, ..change });
    keep_latest(&mut name.history, MAX_HISTORY);
}

fn keep_latest<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rollbacks_go_back_through_the_live_champions_once_each() {
        let (mut name, mut served) = (StableName::default(), Vec::new());
        for id in ["a", "b", "gone", "c", "b", "d"] {
            promote(&mut name, id, String::new());
        }
        while !name.previous.is_empty() {
            roll_back(&mut name, |id| id != "gone", String::new());
            served.push(name.champion.clone());
        }
        assert_eq!(served, ["b", "c", "a"]);

        (0..2000).for_each(|number| promote(&mut name, &number.to_string(), String::new()));
        assert_eq!((name.history.len(), name.earlier.len(), name.earlier[99].as_str()), (1000, 100, "1997"));
    }

    #[test]
    fn only_a_serving_challenger_is_promoted_by_policy_and_the_others_then_wait_again() {
        let mut name = StableName::default();
        promote(&mut name, "old", String::new());
        let update = |name: &mut StableName, auto_promote| {
            let add = vec!["a".into(), "b".into(), "a".into()];
            update_challengers(name, &UpdateChallengersRequest { add, auto_promote, ..Default::default() }).unwrap();
        };
        let after = |name: &mut StableName, id, decision| {
            settle(name, id, decision, "a cause".into());
            (name.champion.clone(), Vec::from_iter(name.serving()).join(" "))
        };
        update(&mut name, None);
        assert_eq!(after(&mut name, "a", ChallengerDecision::Serve), ("old".into(), "a".into()));
        assert_eq!(after(&mut name, "a", ChallengerDecision::Promote).0, "old");
        update(&mut name, Some(true));
        assert_eq!(after(&mut name, "b", ChallengerDecision::Promote).0, "old");
        assert_eq!(after(&mut name, "b", ChallengerDecision::Serve).1, "a b");
        assert_eq!(after(&mut name, "a", ChallengerDecision::Promote), ("a".into(), String::new()));
        assert_eq!((name.previous.as_str(), name.challengers.len()), ("old", 1));
        roll_back(&mut name, |_| true, String::new());
        assert!(!name.auto_promote);
    }

    #[test]
    fn no_name_can_be_taken_for_a_submission() {
        assert_eq!(checked("Chat-v2.eu_west").unwrap(), "chat-v2.eu_west");
        for bad in ["", "chat_v2", "chat_V2", "..", "a/b", "a\0", "é", &"a".repeat(65)] {
            assert!(checked(bad).is_err(), "{bad}");
        }
    }
}
