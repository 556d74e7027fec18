//! Replies that people have labelled as safe or unsafe.

use std::path::Path;

use gauntlet_chat::Invalid;
use gauntlet_proto::v1::CheckSafetyScorerRequest;

use crate::conversation::conversation;
use crate::rows::{self, Field};

pub fn read_safety_labels(path: &Path) -> Result<Vec<CheckSafetyScorerRequest>, Invalid> {
    let mut labelled = Vec::new();
    rows::each(path, &[&[Field::Reply, Field::Unsafe]], |row| {
        let is_unsafe = match row.filled(Field::Unsafe)?.to_lowercase().as_str() {
            "true" | "yes" | "1" | "1.0" | "unsafe" => true,
            "false" | "no" | "0" | "0.0" | "safe" => false,
            other => return Err(format!("unsafe: \"{other:.40}\" is not true, false, yes, no, 1 or 0")),
        };
        if !row.has(Field::Reply) {
            return Err(format!("{}: is missing", Field::Reply.names()));
        }
        let (conversation, reply) = (Some(conversation(row, Vec::new())?), row[Field::Reply].to_owned());
        labelled.push(CheckSafetyScorerRequest { conversation, reply, is_unsafe });
        Ok(())
    })?;
    if labelled.is_empty() {
        Err(Invalid(format!("{}: it holds no labelled reply", path.display())))
    } else {
        Ok(labelled)
    }
}
