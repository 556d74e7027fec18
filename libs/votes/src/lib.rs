//! Files of votes and of safety labels, as arenas export them and people save them: CSV, JSON Lines or a JSON array.

mod conversation;
mod labelled;
mod replies;
mod rows;
mod safety_labels;
#[cfg(test)]
mod tests;

use std::path::Path;

use foldhash::HashMap;
use gauntlet_chat::Invalid;
use gauntlet_chat::files::is_same_name;
use gauntlet_stats::style::{Contrast, contrast};
use gauntlet_stats::{Votes, Winner};

pub use self::labelled::{figures, read_pairs};
use self::replies::Replies;
use self::rows::{Field, Row};
pub use self::safety_labels::read_safety_labels;

/// A fit's time grows with the cube of this.
pub const MAX_MODELS: usize = 2000;

const SPELLINGS: [(&str, Winner); 9] = [
    ("left", Winner::Left),
    ("right", Winner::Right),
    ("tie", Winner::Tie),
    ("model_a", Winner::Left),
    ("model_b", Winner::Right),
    ("tie (bothbad)", Winner::Tie),
    ("both_bad", Winner::Tie),
    ("both_good", Winner::Tie),
    ("draw", Winner::Tie),
];

#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub votes: &'a Path,
    /// Holds the replies by `id`, where the votes' own rows do not.
    pub pairs: Option<&'a Path>,
}

#[derive(Debug, PartialEq)]
pub struct Read {
    pub votes: Votes,
    pub warnings: Vec<String>,
}

/// Reads who won against whom. `with_style` also reads the replies, for how their styles differ.
pub fn read(files: Files, with_style: bool) -> Result<Read, Invalid> {
    let replies = with_style.then(|| Replies::new(files.pairs)).transpose()?;
    let (mut votes, mut against_itself) = (Votes::default(), 0);
    rows::each(files.votes, &[&[Field::Left, Field::Right, Field::Winner]], |row| {
        let (left, right, winner) = (row.filled(Field::Left)?, row.filled(Field::Right)?, winner(row)?);
        let texts = replies.as_ref().map(|replies| replies.of(row)).transpose()?;
        let style = texts.map_or(Contrast::default(), |it| contrast(&it[Field::LeftReply], &it[Field::RightReply]));
        if left == right {
            against_itself += 1;
        } else {
            votes.add(left, right, winner, style);
        }
        if votes.names().len() > MAX_MODELS { Err(format!("there are more than {MAX_MODELS} models")) } else { Ok(()) }
    })?;
    if votes.all.is_empty() {
        return Err(Invalid(format!("{}: it holds no vote between two models", files.votes.display())));
    }
    let skipped = (against_itself > 0).then(|| format!("votes left out, as a model met itself: {against_itself}"));
    Ok(Read { warnings: skipped.into_iter().chain(lookalikes(votes.names())).collect(), votes })
}

/// A side, a tie, or the name of one of the row's models.
fn winner(row: &Row) -> Result<Winner, String> {
    let said = row.filled(Field::Winner)?;
    let spelled = |is_it: fn(&str, &str) -> bool| SPELLINGS.iter().find(|it| is_it(it.0, said)).map(|it| it.1);
    let named = |(side, winner)| (&row[side] == said).then_some(winner);
    let found = spelled(str::eq)
        .or_else(|| [(Field::Left, Winner::Left), (Field::Right, Winner::Right)].into_iter().find_map(named))
        .or_else(|| spelled(is_same_name));
    found.ok_or_else(|| {
        let known = SPELLINGS.map(|(spelling, _)| spelling).join(", ");
        format!("winner: \"{said:.80}\" is neither of the row's models, nor one of {known}")
    })
}

fn lookalikes(names: &[String]) -> Vec<String> {
    let mut seen = HashMap::default();
    let lookalike = |name| {
        let other = seen.insert(String::from_iter(str::split_whitespace(name)).to_lowercase(), name)?;
        Some(format!("{other:?} and {name:?} differ only in case or spacing, and are rated as two models"))
    };
    names.iter().map(String::as_str).filter_map(lookalike).collect()
}
