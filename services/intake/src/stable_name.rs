//! How a stable name's record changes. Nothing here does I/O.

use std::mem::{replace, take};
use std::time::SystemTime;

use gauntlet_proto::v1::{NameChange, StableName};
use gauntlet_requests::Invalid;
use gauntlet_spine::names::is_submission_id;

use crate::spec::{MAX_NAME_BYTES, is_name_letter};

const MAX_HISTORY: usize = 1000;
const MAX_EARLIER: usize = 100;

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
    record(name, false, cause);
}

/// Earlier champions that are no longer live are passed over, since nothing kept them from retiring.
pub fn roll_back(name: &mut StableName, is_live: impl Fn(&str) -> bool, cause: String) {
    name.champion = take(&mut name.previous);
    name.earlier.retain(|id| is_live(id));
    name.previous = name.earlier.pop().unwrap_or_default();
    record(name, true, cause);
}

fn record(name: &mut StableName, rollback: bool, cause: String) {
    let time = Some(SystemTime::now().into());
    name.create_time = name.create_time.or(time);
    name.history.push(NameChange { champion: name.champion.clone(), rollback, time, cause });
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
    fn no_name_can_be_taken_for_a_submission() {
        assert_eq!(checked("Chat-v2.eu_west").unwrap(), "chat-v2.eu_west");
        for bad in ["", "chat_v2", "chat_V2", "..", "a/b", "a\0", "é", &"a".repeat(65)] {
            assert!(checked(bad).is_err(), "{bad}");
        }
    }
}
