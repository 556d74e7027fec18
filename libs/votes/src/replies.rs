//! The two replies behind a vote.

use std::path::Path;

use foldhash::HashMap;
use gauntlet_chat::Invalid;

use crate::rows::{self, Field, Row};

const BOTH: [Field; 2] = [Field::LeftReply, Field::RightReply];

/// The rows of a file of pairs by their id, if there is such a file.
pub struct Replies(Option<HashMap<String, Row<'static>>>);

impl Replies {
    pub fn new(pairs: Option<&Path>) -> Result<Self, Invalid> {
        let Some(path) = pairs else { return Ok(Self(None)) };
        let mut by_id = HashMap::default();
        rows::each(path, &[&[Field::Id, Field::LeftReply, Field::RightReply]], |row| {
            let id = row.filled(Field::Id)?;
            match by_id.insert(id.to_owned(), with_both(row)?.clone().into_owned()) {
                Some(_) => Err(format!("id: \"{id:.80}\" is that of an earlier pair")),
                None => Ok(()),
            }
        })?;
        Ok(Self(Some(by_id)))
    }

    /// The row that holds the replies of `vote`.
    pub fn of<'a>(&'a self, vote: &'a Row) -> Result<&'a Row<'a>, String> {
        let Some(by_id) = &self.0 else {
            return with_both(vote)
                .map_err(|problem| problem + ": if another file holds the replies, give it as --pairs");
        };
        let id = vote.filled(Field::Id)?;
        by_id.get(id).ok_or_else(|| format!("id: no pair has \"{id:.80}\""))
    }
}

/// A reply may be empty, but its field must be there.
fn with_both<'a>(row: &'a Row) -> Result<&'a Row<'a>, String> {
    BOTH.into_iter()
        .find(|&field| !row.has(field))
        .map_or(Ok(row), |field| Err(format!("{}: is missing", field.names())))
}
